"""Rectangular regions of a tensor, and how they lie in flat memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offset, other.offset))
        shape = tuple(
            min(ours, theirs) - start for ours, theirs, start in zip(self._ends, other._ends, starts, strict=True)
        )
        return Box(starts, shape) if all(length > 0 for length in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Returns the index that takes this box out of a tensor that holds `outer`."""
        axes = zip(self.offset, self._ends, outer.offset, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in axes)

    def part(self, start: int, stop: int) -> Iterator[tuple[int, "Box"]]:
        """Yields the boxes that the elements from `start` to `stop` fill, each after the number of its first element.

        Elements are counted row by row. So a matrix gives at most the end of a row, whole rows, and the start of a row.
        """
        start, stop = max(start, 0), min(stop, self.size)
        if start >= stop:
            return
        if stop - start == self.size:
            yield 0, self
            return
        row = Box(self.offset[1:], self.shape[1:])
        while start < stop:
            index, column = divmod(start, row.size)
            count = 1 if column else max(1, (stop - start) // row.size)
            for first, box in row.part(column, stop - index * row.size):
                yield index * row.size + first, Box((self.offset[0] + index, *box.offset), (count, *box.shape))
            start = (index + count) * row.size

    @property
    def _ends(self) -> tuple[int, ...]:
        return tuple(start + length for start, length in zip(self.offset, self.shape, strict=True))
