"""The record that a run keeps in its folder. docs/real-runs.md describes the format."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import KEYS, parse_keys
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.resume import LAYOUT_OF_STATE, MATHEMATICS, SETTINGS_OF_STATE

FILE_NAME = "overlap_run.json"
_FORMAT = 1
# What the first release wrote. Never add to this: its records would then count as damaged.
_IN_EVERY_RECORD = (
    *("tp", "pp", "vp", "cp", "ep", "etp", "fsdp", "embedding_as_layer", "loss_as_layer"),
    *("overlap_grad_reduce", "bucket_size"),
)


def has_checkpoint(folder: str | Path) -> bool:
    """A whole one, which NeMo will resume from. A run that never saved has nothing to keep."""
    lasts = Path(folder, "checkpoints").glob("*last")
    return any(path.is_dir() and not path.with_name(f"{path.name}-unfinished").exists() for path in lasts)


def read_kept(folder: str | Path) -> dict[str, dict[str, Any]] | None:
    """What a resumed run must keep, or None if the folder has no record."""
    path = Path(folder, FILE_NAME)
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] > _FORMAT:
            message = f"{path} has format {record['format']}, from a newer nemo-overlap than this. Upgrade to resume."
            raise JobError(error("bad-record", message))
        kept = {
            "mathematics": {key: record["mathematics"].get(key) for key in (*MATHEMATICS, "blend")},
            "layout": _state(record["plan"]["layout"], LAYOUT_OF_STATE, asdict(Layout(gpus=1))),
            "settings": _state(record["plan"]["settings"], SETTINGS_OF_STATE, {}),
        }
        for values in kept.values():
            values |= _checked(values)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as problem:
        if isinstance(problem, JobError) and problem.findings[0].code == "bad-record":
            raise
        cause = f"{problem} is missing" if isinstance(problem, KeyError) else problem
        message = (
            f"{path} is damaged ({cause}). Restore it; or delete it, and pin the layout, bucket_size and "
            "global_batch_size that the run's log shows. The checkpoints are untouched."
        )
        raise JobError(error("bad-record", message)) from None
    return kept


def _state(stored: dict[str, Any], names: Iterable[str], defaults: dict[str, Any]) -> dict[str, Any]:
    """A name that is newer than the record takes its default, which is what the run had."""
    return {name: stored[name] if name in _IN_EVERY_RECORD else stored.get(name, defaults.get(name)) for name in names}


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    return parse_keys({key: value for key, value in values.items() if key in KEYS and value != "fp32"})


def write_record(folder: str | Path, content: dict[str, Any]) -> None:
    """A reader sees the old record or the new one, never a part. Raises OSError."""
    path = Path(folder, FILE_NAME)
    draft = path.with_name(f".{FILE_NAME}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            json.dump({"format": _FORMAT, **content}, file, indent=2, default=str)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
