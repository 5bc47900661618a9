"""The figures of each step of one attempt, as JSON lines. `nemo-overlap report` draws them."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from nemo_overlap.node.stored_json import from_stored

_HEADER = {"format": 1}


@dataclass(frozen=True)
class Entry:
    """A step as rank 0 saw it, or else a save."""

    step: int
    saved: bool = False
    loss: float | None = None
    not_finite: bool = False  # the loss, which JSON could not hold
    step_s: float | None = None
    gpu_gib: float | None = None  # the most that tensors have taken since the process started
    host_gib: float | None = None


def append(path: Path, entries: Iterable[Entry]) -> None:
    """Raises OSError."""
    rows = [
        {name: value for name, value in asdict(each).items() if value is not None and value is not False}
        for each in entries
    ]
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in ([] if file.tell() else [_HEADER]) + rows)


def read(path: Path) -> list[Entry]:
    """Returns nothing if there is no such file. Raises ValueError, with the path and the cause, if it is unusable."""
    try:
        with path.open("rb") as file:
            if (header := file.readline()) and json.loads(header) != _HEADER:
                raise ValueError(f"it begins with {header!r:.40}, and this release reads {json.dumps(_HEADER)}")
            entries = []
            for line in file:
                # A kill may cut a line short.
                with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
                    entries.append(from_stored(json.loads(line), Entry))
            return entries
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as problem:
        raise ValueError(f"Cannot read {path}: {getattr(problem, 'strerror', problem)}.") from None
