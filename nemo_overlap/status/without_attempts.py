"""The status of a folder in which no attempt is recorded: a run of an earlier release, or dumps alone."""

import json
import math
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, note, warning
from nemo_overlap.run_files import DUMPS_FOLDER, OUTCOME_FILE, RECORD_FILE
from nemo_overlap.status.causes import hang_cause
from nemo_overlap.status.flight_recorder import find_hang, holds_dumps
from nemo_overlap.status.run_state import Status

_NO_ATTEMPTS = (
    "No job has reported its progress here, so the step may be behind, and a job that is running looks stopped."
)


def status_from_record(folder: Path, checkpoints: list[int], findings: list[Finding]) -> Status | None:
    files = [path for name in (RECORD_FILE, OUTCOME_FILE) if (path := folder / name).exists()]
    if not (files or checkpoints):
        return None
    record, outcome = (_read(folder / name, findings) for name in (RECORD_FILE, OUTCOME_FILE))
    step = max([int(_number(outcome, "last_step") or 0), *checkpoints])
    max_steps = int(_number(record, "mathematics", "max_steps") or 0) or None
    status = Status(
        str(folder),
        "finished" if max_steps and step >= max_steps else "stopped",
        step=step,
        max_steps=max_steps,
        step_s=_number(outcome, "step_s"),
        tokens_per_s_per_gpu=_number(outcome, "tokens_per_s_per_gpu"),
        planned_step_s=_number(record, "plan", "estimate", "step_s"),
        planned_tokens_per_s_per_gpu=_number(record, "plan", "estimate", "tokens_per_s_per_gpu"),
        updated=max((path.stat().st_mtime for path in files), default=None),
    )
    if status.state == "stopped":
        status.findings.append(note("no-attempts", _NO_ATTEMPTS))
        # Each start rewrites the record, so older dumps are those of a failure that the run has got past.
        if _all_written_after(folder / DUMPS_FOLDER, status.updated or 0) and (
            hang := find_hang(folder / DUMPS_FOLDER)
        ):
            status.state, status.cause = "failed", hang_cause(hang)
    return status


def status_of_dumps(folder: Path) -> Status | None:
    dumps = next((each for each in (folder, folder / DUMPS_FOLDER) if holds_dumps(each)), None)
    if dumps is None:
        return None
    if hang := find_hang(dumps):
        return Status(str(folder), "failed", cause=hang_cause(hang))
    return Status(str(folder), "stopped", "In these dumps, no rank waits for another.")


def _all_written_after(folder: Path, moment: float) -> bool:
    return folder.is_dir() and all(path.stat().st_mtime >= moment for path in folder.iterdir())


def _read(path: Path, findings: list[Finding]) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as problem:
        cause = getattr(problem, "strerror", problem)
        findings.append(warning("bad-status-file", f"Cannot read {path}: {cause}. The answer lacks its figures."))
        return None


def _number(stored: Any, *keys: str) -> float | None:
    for key in keys:
        stored = stored.get(key) if isinstance(stored, dict) else None
    return stored if isinstance(stored, int | float) and math.isfinite(stored) else None
