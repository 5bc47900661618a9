"""A status as plain lines, which read the same in a terminal and in a job's log."""

import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from nemo_overlap.node.attempts import Cause
from nemo_overlap.plan.findings import printable
from nemo_overlap.status.run_state import Status

_LABEL, _WIDTH = 13, 120
_MOST_CHECKPOINTS = 8


def as_text(status: Status) -> str:
    lines = [printable(f"{status.folder}: {status.state}")]
    for label, value in (*_cause(status, status.cause), *_progress(status), *_history(status)):
        lines += textwrap.wrap(
            printable(value),
            _WIDTH,
            initial_indent=f"  {label:{_LABEL}}",
            subsequent_indent=" " * (_LABEL + 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join([*lines, *(printable(str(finding)) for finding in status.findings)])


def _cause(status: Status, cause: Cause | None) -> Iterator[tuple[str, str]]:
    if status.detail:
        yield "Why" if status.state == "stopped" else "Now", status.detail
    if cause is None:
        return
    yield "Cause", cause.summary
    resumes = f" Submitted again, the run resumes from step {status.checkpoints[-1]:,}." if status.checkpoints else ""
    yield "What to do", cause.advice + resumes
    if cause.evidence:
        yield "Evidence", str(Path(status.folder, cause.evidence))


def _progress(status: Status) -> Iterator[tuple[str, str]]:
    if status.step is None:
        return
    share = f" of {status.max_steps:,} ({status.step * 100 // status.max_steps}%)" if status.max_steps else ""
    yield "Step", f"{status.step:,}{share}"
    if status.loss is not None:
        yield "Loss", f"{status.loss:.4f}"
    if status.step_s:
        yield "Speed", _speed(status.step_s, status.tokens_per_s_per_gpu)
    if status.planned_step_s:
        reached = f"; the run reaches {status.planned_step_s / status.step_s:.0%} of that" if status.step_s else ""
        yield "Planned", _speed(status.planned_step_s, status.planned_tokens_per_s_per_gpu) + reached
    if left_s := status.time_left_s:
        yield "Time left", f"{_duration(left_s)} of training"
    shown = ", ".join(map(str, status.checkpoints[-_MOST_CHECKPOINTS:])) or "none"
    earlier = len(status.checkpoints) - _MOST_CHECKPOINTS
    yield "Checkpoints", shown + (f", and {earlier:,} earlier" if earlier > 0 else "")


def _history(status: Status) -> Iterator[tuple[str, str]]:
    if status.restarts is not None:
        yield "Restarts", f"{status.restarts:,}"
    if status.last_failure:
        yield "Last failure", status.last_failure
    if status.training_share is not None and status.running_s:
        yield "Training", f"{status.training_share:.0%} of the {_duration(status.running_s)} that its jobs have run"
    if status.updated:
        job = f", from Slurm job {status.slurm_job}" if status.slurm_job else ""
        yield "Last news", f"{_duration(max(0, time.time() - status.updated))} ago{job}"
    yield from zip(("Log", "Batch log"), status.logs, strict=False)


def _speed(step_s: float, tokens: float | None) -> str:
    return f"{step_s:.3f} s a step" + (f", {tokens:,.0f} tokens/s a rank" if tokens else "")


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"
