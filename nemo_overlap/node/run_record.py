"""The record that a run keeps in its folder. docs/real-runs.md describes the format."""

import json
from pathlib import Path
from typing import Any

from nemo_overlap.node.checkpoint_format import is_reshardable
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import MATHEMATICS, STATE, checked
from nemo_overlap.plan.records.job import FULL_PRECISION, Job
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.resume import FROM_THE_RECORD, ResumeState
from nemo_overlap.run_files import RECORD_FILE, write_atomically

_FORMAT = 1
# What the first release wrote. Never add to this: its records would then count as damaged.
_IN_EVERY_RECORD = (
    *("tp", "pp", "vp", "cp", "ep", "etp", "fsdp", "embedding_as_layer", "loss_as_layer"),
    *("overlap_grad_reduce", "bucket_size"),
)


def read_resume_state(folder: str | Path, checkpoint: Path | None = None) -> ResumeState | None:
    """Reads what a resumed run must keep. Returns None if the folder has no record."""
    path = Path(folder, RECORD_FILE)
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] > _FORMAT:
            message = f"{path} has format {record['format']}, from a newer nemo-overlap than this. Upgrade to resume."
            raise JobError(error("bad-record", message))
        pins = _mathematics(record["mathematics"]) | _state(record["plan"]["layout"] | record["plan"]["settings"])
        return ResumeState(pins, record["mathematics"].get("blend"), bool(checkpoint and is_reshardable(checkpoint)))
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


def _mathematics(stored: dict[str, Any]) -> Pins:
    pins = Pins.named(stored, FROM_THE_RECORD).only(MATHEMATICS).without_none()
    if pins.get(Job.precision) == FULL_PRECISION:  # which no key names
        return pins | checked(pins.without([Job.precision]))
    return checked(pins)


def _state(stored: dict[str, Any]) -> Pins:
    """Reads what the optimizer's state depends on.

    A setting that is newer than the record takes its default, which is what the run had. One whose default is None
    could be set before we recorded it, so it stays unknown.
    """
    defaults = {setting.name: setting.default for setting in STATE if setting.default is not None}
    required = {name: stored[name] for name in _IN_EVERY_RECORD}
    pins = checked(Pins.named(defaults | stored | required, FROM_THE_RECORD).only(STATE))
    if pins[OverlapSettings.bucket_size] is None:  # without buckets, any size will do
        return pins.without([OverlapSettings.bucket_size])
    return pins


def write_record(folder: str | Path, content: dict[str, Any]) -> None:
    """Raises OSError."""
    write_atomically(Path(folder, RECORD_FILE), json.dumps({"format": _FORMAT, **content}, indent=2, default=str))
