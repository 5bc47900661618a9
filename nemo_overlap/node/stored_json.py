"""Stores a flat dataclass as versioned JSON. It runs in a job's image, where only the standard library is certain."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from nemo_overlap.run_files import write_atomically

_FORMAT = 1
_T = TypeVar("_T")


def store(path: Path, record: Any) -> None:
    """Raises OSError."""
    write_atomically(path, json.dumps({"format": _FORMAT, **asdict(record)}))


def load(path: Path, shape: type[_T]) -> _T | None:
    """Returns None if there is no such file. Raises ValueError, with the path and the cause, if it cannot be used."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"it has format {stored['format']!r}, and this release reads {_FORMAT}")
        return from_stored(stored, shape)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as problem:
        cause = f"{problem} is missing" if isinstance(problem, KeyError) else getattr(problem, "strerror", problem)
        raise ValueError(f"Cannot read {path}: {cause}.") from None


def from_stored(stored: Any, shape: type[_T]) -> _T:
    """Raises ValueError for a value of another type, and TypeError for one that is missing."""
    known = [each for each in fields(shape) if each.name in stored]  # type: ignore[arg-type]
    for each in known:
        if not _is_a(stored[each.name], each.type):
            raise ValueError(f"{each.name} is {stored[each.name]!r:.40}")
    return shape(**{each.name: stored[each.name] for each in known})


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, *get_args(kind)) for item in value)
    if alternatives := get_args(kind):
        return any(_is_a(value, each) for each in alternatives)
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)
