"""Reads any part of the optimizer state of an indexed checkpoint, one saved chunk at a time."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.training.boxes import Box
from nemo_overlap.training.state_index import Piece, Place, StateIndex

_Views = list[tuple[Box, Any]]  # boxes of one of the model's tensors, each with the memory that holds it


class StateReader:
    """Each method fills a flat tensor with the elements of a parameter, from `start` on."""

    def __init__(self, weights: Path, index: StateIndex) -> None:
        self._files = FileSystemReader(weights)
        metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(metadata, is_coordinator=False)
        self._saved = metadata.state_dict_metadata
        self._places: dict[str, dict[Box, Place]] = defaultdict(dict)
        for place in index.places:  # norms and tied embeddings are saved by several ranks, and one copy will do
            self._places[place.tensor].setdefault(place.box, place)

    def has_remainders(self, pieces: list[Piece]) -> bool:
        return any(place.remainders for place in self._places[pieces[0].tensor].values())

    def read_state(self, name: str, pieces: list[Piece], start: int, into: Any) -> None:
        for piece in pieces:
            targets = _views(into, piece.box, start - piece.start)
            copied = sum(_copy(sources, targets) for sources in self._state_chunks(name, piece.tensor, targets))
            only_padding_is_new = piece.padded and self._places[piece.tensor]
            if copied < sum(box.size for box, _ in targets) and not only_padding_is_new:
                message = (
                    f"{self._files.path} lacks optimizer state for {piece.tensor}, so this run trains other weights "
                    "than it did. Undo that change, or start a run under another name with restore_from."
                )
                raise JobError(error("cannot-resume", message))

    def read_weights(self, pieces: list[Piece], start: int, into: Any) -> None:
        for piece in pieces:
            targets = _views(into, piece.box, start - piece.start)
            for chunk in self._saved[piece.tensor].chunks:
                box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
                if _overlaps(box, targets):
                    _copy([(box, self._read(piece.tensor, chunk))], targets)

    def _state_chunks(self, name: str, tensor: str, targets: _Views) -> Iterator[_Views]:
        """Reads the chunks that hold some of the targets. A chunk is what one rank had of one parameter."""
        for place in self._places[tensor].values():
            if not _overlaps(place.box, targets):
                continue
            key = f"{place.bucket}.{name}"
            for chunk in self._saved[key].chunks:
                start = chunk.offsets[0] - place.start
                if any(_overlaps(box, targets) for _, box in place.box.part(start, start + chunk.sizes[0])):
                    yield _views(self._read(key, chunk), place.box, start)

    def _read(self, key: str, chunk: Any) -> Any:
        index, origin = MetadataIndex(key, chunk.offsets), torch.Size([0] * len(chunk.sizes))
        target = _Target(torch.empty(chunk.sizes, dtype=self._saved[key].properties.dtype))
        item = ReadItem(LoadItemType.TENSOR, index, origin, index, origin, chunk.sizes)
        self._files.read_data(LoadPlan([item]), target).wait()
        return target.tensor


class _Target:
    """As much of torch's LoadPlanner as its reader needs to fill one tensor."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def resolve_tensor(self, item: Any) -> Any:
        return self.tensor

    def commit_tensor(self, item: Any, tensor: Any) -> None:
        pass


def _views(flat: Any, box: Box, start: int) -> _Views:
    """Shapes a flat tensor whose first element is number `start` of the box. It may begin before it, or end after."""
    parts = box.part(start, start + len(flat))
    return [(part, flat.narrow(0, first - start, part.size).view(part.shape)) for first, part in parts]


def _overlaps(box: Box, views: _Views) -> bool:
    return any(box.overlap(other) for other, _ in views)


def _copy(sources: _Views, targets: _Views) -> int:
    """Copies what the two have in common, and counts its elements."""
    copied = 0
    for source_box, source in sources:
        for target_box, target in targets:
            if common := source_box.overlap(target_box):
                target[common.within(target_box)].copy_(source[common.within(source_box)])
                copied += common.size
    return copied
