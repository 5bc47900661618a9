"""The record that a run keeps in its folder. docs/real-runs.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_overlap.node.checkpoint_format import is_reshardable
from nemo_overlap.node.checkpoints import folder_of, step_of
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import MATHEMATICS, RETENTION, SPEED, STATE, checked
from nemo_overlap.plan.records.hardware import CPU
from nemo_overlap.plan.records.job import FULL_PRECISION, Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resume import FROM_THE_RECORD, Progress, ResumeState
from nemo_overlap.run_files import RECORD_FILE, write_atomically

Record = dict[str, Any]

_FORMAT = 2
# What the first release wrote. Never add to this: its records would then count as damaged.
_IN_EVERY_RECORD = (
    *("tp", "pp", "vp", "cp", "ep", "etp", "fsdp", "embedding_as_layer", "loss_as_layer"),
    *("overlap_grad_reduce", "bucket_size"),
)
_ONCE_ONLY_OVERRIDES = (Layout.pipeline_split, Layout.optimizer_instances)
_WHERE_IT_RAN = (Job.gpu, Job.num_nodes, Job.gpus_per_node)


def read_record(folder: str | Path) -> Record | None:
    """Returns the record in today's format, or None if the folder has none."""
    path = Path(folder, RECORD_FILE)
    with _refusing_damage(path):
        try:
            record: Record = json.loads(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return None
        if record["format"] > _FORMAT:
            message = f"{path} has format {record['format']}, from a newer nemo-overlap than this. Upgrade to resume."
            raise JobError(error("bad-record", message))
        return _from_format_1(record) if record["format"] == 1 else record


def write_record(folder: str | Path, content: Record) -> None:
    """Raises OSError."""
    write_atomically(Path(folder, RECORD_FILE), json.dumps({"format": _FORMAT, **content}, indent=2, default=str))


def history_entry(progress: Progress, mathematics: dict[str, Any], changes: dict[str, Any], time: str | None) -> Record:
    """Describes a stretch of the run: where it begins, its batch, and each value that it changed."""
    batch = {setting.name: mathematics[setting.name] for setting in (Job.global_batch_size, Job.seq_length)}
    return {"time": time, **progress._asdict(), **batch, "changes": changes}


def progress_at(history: list[Record], step: int) -> Progress:
    """A run that went back has several stretches over one step, and the latest counts."""
    entry = next((each for each in reversed(history) if each["step"] < step), history[0])
    start = Progress(*(int(entry[name]) for name in Progress._fields))
    return start.at(step, int(entry[Job.global_batch_size.name]), int(entry[Job.seq_length.name]))


def read_resume_state(folder: str | Path, checkpoint: Path | None = None) -> ResumeState | None:
    """Reads what a run must keep to resume from `checkpoint`. Returns None if the folder has no record."""
    if (record := read_record(folder)) is None:
        return None
    with _refusing_damage(Path(folder, RECORD_FILE)):
        plan, reshardable = record["plan"], bool(checkpoint and is_reshardable(checkpoint))
        state = plan["layout"] | plan["settings"] | plan.get("companions", {})
        if "pipeline_layout" in state:  # its name before it was a key
            state[Layout.pipeline_split.name] = state["pipeline_layout"] or Layout.pipeline_split.default
        pins = _mathematics(record["mathematics"]) | _state(state if reshardable else record.get("bound_to") or state)
        pins |= checked(Pins.named(state, FROM_THE_RECORD).only(SPEED).without_none())
        pins |= Pins.named(plan, FROM_THE_RECORD).only(_WHERE_IT_RAN)
        pins |= Pins.named(record, FROM_THE_RECORD).only([RunOptions.restore_from])
        pins |= checked(Pins.named(record.get("retention", {}), FROM_THE_RECORD).only(RETENTION))
        resumed = ResumeState(pins, record["mathematics"].get("blend"), reshardable, plan["recipe"])
        progress = progress_at(record["history"], (step_of(folder_of(checkpoint)) if checkpoint else None) or 0)
        resumed = replace(resumed, framework=plan.get("framework", resumed.framework))
        return replace(resumed, rehearsal=bool(plan["recipe"]) and plan["gpu"] == CPU.key, progress=progress)


def _from_format_1(record: Record) -> Record:
    """That release's checkpoints load only into the layout that wrote them, which `bound_to` remembers."""
    settings = record["plan"]["layout"] | record["plan"]["settings"]
    bound_to = {setting.name: settings[setting.name] for setting in STATE if setting.name in settings}
    history = [history_entry(Progress(), record["mathematics"], {}, time=None)]
    return record | {"format": _FORMAT, "history": history, "bound_to": bound_to}


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as problem:
        if isinstance(problem, JobError) and problem.findings[0].code == "bad-record":
            raise
        cause = f"{problem} is missing" if isinstance(problem, KeyError) else problem
        message = (
            f"{path} is damaged ({cause}). Restore it; or delete it, and give again each key that the run's log "
            "shows as yours, with its global_batch_size. The checkpoints are untouched."
        )
        raise JobError(error("bad-record", message)) from None


def _mathematics(stored: dict[str, Any]) -> Pins:
    pins = Pins.named(stored, FROM_THE_RECORD).only(MATHEMATICS).without_none()
    if pins.get(Job.precision) == FULL_PRECISION:  # which no key names
        return pins | checked(pins.without([Job.precision]))
    return checked(pins)


def _state(stored: dict[str, Any]) -> Pins:
    """Reads what the optimizer's state depends on.

    A setting that is newer than the record takes its default, which is what the run had. One that an override
    could set before we recorded it stays unknown.
    """
    known = (setting for setting in STATE if setting.default is not None and setting not in _ONCE_ONLY_OVERRIDES)
    defaults = {setting.name: setting.default for setting in known}
    required = {name: stored[name] for name in _IN_EVERY_RECORD}
    pins = checked(Pins.named(defaults | stored | required, FROM_THE_RECORD).only(STATE))
    if pins[OverlapSettings.bucket_size] is None:  # without buckets, any size will do
        return pins.without([OverlapSettings.bucket_size])
    return pins
