"""A job's last act, once its ranks are gone: it records how the attempt ended, and ends the log with the status."""

import atexit
import os
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nemo_overlap.node.attempts import (
    LAUNCH_VARIABLE,
    LOG_VARIABLE,
    Attempt,
    Cause,
    End,
    LateNodes,
    Progress,
    attempts_in,
    begin_attempt,
    launch_id,
    logs_of_this_job,
)
from nemo_overlap.node.boot import say, submitted_task
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.stored_json import load
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import printable
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.rules.nemo_quirks import RUNS_FOLDER
from nemo_overlap.status.causes import Inquest, missing_nodes
from nemo_overlap.status.launcher_log import read_logs, what_was_said
from nemo_overlap.status.reading import is_alive, status_of_attempt
from nemo_overlap.status.text import as_text

_JOB_FOLDER = "/nemo_run"  # where a container has the folder that holds the logs


def last_words(run_dir: Path, saves: bool, started: float, failed: bool, log: str) -> str | None:
    """Closes this launch's attempt, and returns its status. Raises OSError or ValueError.

    A job that was refused, or that found its run finished, has no attempt and leaves none.
    """
    late = load(LateNodes.path(run_dir), LateNodes)
    late = late if late and late.launch == launch_id() else None
    if late:
        LateNodes.remove(run_dir)
    last = _last_of_this_launch(run_dir, started)
    if last is None:
        code, line = what_was_said(log, 0).finding or (None, None)
        if not failed or code not in (None, "node-missing") or (saves and _is_in_use(run_dir)):
            return line and printable(f"the job did not start: {line}")
        last = begin_attempt(run_dir, started, saves)
    elif late and not late.ranks:
        late = None  # a node that could not enter the roster, and trained

    attempt, progress = last
    verdict = missing_nodes(late) if late else Inquest(attempt, progress, log).verdict()
    if isinstance(verdict, Cause):
        attempt.write(verdict)
    attempt.write(End(time.time(), verdict if isinstance(verdict, str) else None))
    checkpoints = [each.step for each in whole_checkpoints(run_dir)] if saves else []
    return f"status of {as_text(replace(status_of_attempt(attempt, progress), checkpoints=checkpoints))}"


def _last_of_this_launch(run_dir: Path, started: float) -> tuple[Attempt, Progress] | None:
    for attempt, progress in attempts_in(run_dir):
        if progress.launch == launch_id():
            return attempt, progress
        if progress.updated < started and attempt.end():
            break
    return None


def _is_in_use(run_dir: Path) -> bool:
    attempt, progress = next((found for found in attempts_in(run_dir) if found[1].saves), (None, None))
    return bool(attempt and progress and not (progress.ending or attempt.end()) and is_alive(attempt, progress))


def _close(task: Task, started: float, failed: bool, log: str) -> None:
    if not (task.job and task.job.recipe):  # only our recipes report their progress
        return
    run_dir = Path(task.job.run_dir or Path(RUNS_FOLDER, task.request.pins[RunOptions.name] or task.job.recipe))
    try:
        words = last_words(run_dir.absolute(), task.job.saves, started, failed, log)
    except (OSError, ValueError) as problem:
        words = printable(f"there is no status of {run_dir}: {problem}")
    if words:
        say(words)


def close_at_exit(task: Task) -> None:
    """For the first process of a local job. What it raises at the end is the launcher's word on its ranks."""
    started, pid = time.time(), os.getpid()
    os.environ[LAUNCH_VARIABLE] = secrets.token_hex(8)
    os.environ[LOG_VARIABLE] = next(iter(logs_of_this_job()), "")

    def close() -> None:
        if os.getpid() == pid:
            raised = getattr(sys, "last_value", None)
            sys.stdout.flush()
            log = f"Traceback (most recent call last)\n{type(raised).__name__}: {raised}" if raised else ""
            _close(task, started, raised is not None, log)

    atexit.register(close)


def main(arguments: Sequence[str]) -> None:
    """For the step that our batch script adds: `STARTED EXIT_STATUS COMMAND...`."""
    started, status, *command = arguments
    logs = [path if Path(path).exists() else str(Path(_JOB_FOLDER, Path(path).name)) for path in logs_of_this_job()]
    _close(submitted_task(command), float(started), status != "0", read_logs(logs, launch_id()))


if __name__ == "__main__":
    main(sys.argv[1:])
