"""Reads a run's status from its folder. It writes nothing, and opens a fixed number of files."""

import os
import time
from dataclasses import replace
from pathlib import Path

from nemo_overlap.node.attempts import HEARTBEAT_S, Attempt, Cause, LateNodes, Progress, attempts_of_run, process_space
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.hosts import name_some
from nemo_overlap.node.lock import holder
from nemo_overlap.node.stored_json import load
from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.run_files import RECORD_FILE, STATUS_FOLDER
from nemo_overlap.status.causes import Inquest, missing_nodes, nan_in_loss
from nemo_overlap.status.launcher_log import read_logs, what_was_said
from nemo_overlap.status.run_state import Status
from nemo_overlap.status.without_attempts import status_from_record, status_of_dumps

_SILENT_S = 8 * HEARTBEAT_S  # with room for a file system that caches, and for clocks that differ
_STALLED_STEPS, _STALLED_S = 10, 300
_STOPPED_BY = {
    "stopped": "It saved, and ended before its last step, as it does on SIGTERM or near its time limit.",
    "cancelled": "The job was cancelled.",
    "time limit": "Slurm ended the job at its time limit.",
    "preemption": "The job was preempted.",
    "job requeue": "The job was requeued.",
}


def read_status(path: Path) -> Status:
    """Takes a run's folder, or a folder of flight-recorder dumps. Raises JobError for anything else."""
    try:
        os.scandir(path).close()
        status = _of_folder(path)
    except OSError as problem:
        message = f"Cannot read {str(problem.filename or path)!r}: {problem.strerror}. Name a run's folder, dir/name."
        raise JobError(error("bad-file", message)) from None
    if status is None:
        raise JobError(error("not-a-run", f"{str(path)!r} holds neither a run nor dumps. {_way_out(path)}"))
    return status


def _of_folder(path: Path) -> Status | None:
    checkpoints = [each.step for each in whole_checkpoints(path)]
    findings: list[Finding] = []
    status = late = damage = None
    try:
        late = load(LateNodes.path(path), LateNodes)
        if found := next(attempts_of_run(path, saves=bool(checkpoints)), None):
            status = status_of_attempt(*found)
            if late and late.launch == found[1].launch and not late.ranks:
                late = None  # a node that could not enter the roster, and trains
    except ValueError as problem:
        damage = problem
        findings.append(_damaged(problem))
    status = status or status_from_record(path, checkpoints, findings)
    if late and not (status and status.state == "running"):
        status = _waiting_for(late, status or Status(str(path), "running"))
    if _is_starting(path, status):
        status = replace(status or Status(str(path), "running"), state="running", cause=None)
        status.detail = "A job holds the folder, and has not reported a step yet."
    status = status or status_of_dumps(path)
    if findings and not status:
        raise JobError(error("bad-file", f"{damage} No other file says how the run is doing; read the job's log."))
    return status and replace(status, folder=str(path), checkpoints=checkpoints, findings=findings + status.findings)


def _damaged(problem: ValueError) -> Finding:
    return warning("bad-status-file", f"{problem} The answer is from the run's other files.")


def _is_starting(path: Path, last: Status | None) -> bool:
    """Tells whether a job has taken the folder since the last news. It may be building a data index."""
    if last and last.state == "running":
        return False
    job = holder(path)
    return job is not None and job.since > ((last and last.updated) or 0)


def status_of_attempt(attempt: Attempt, progress: Progress) -> Status:
    status, end = _figures(attempt, progress), None
    verdict: Cause | str | None = None
    try:
        if end := attempt.end():
            verdict = attempt.cause() or end.stopped_by
    except ValueError as problem:
        status.findings.append(_damaged(problem))
    if verdict is None:
        inquest = Inquest(attempt, progress, read_logs(progress.logs, progress.launch))
        has_ended = end or progress.ending or inquest.has_ended or not is_alive(attempt, progress)
        verdict = inquest.verdict() if has_ended else None

    if isinstance(verdict, Cause):
        status.state, status.cause = "failed", verdict
        status.step = max(progress.step, verdict.step or 0)
    elif verdict == "finished":
        status.state = "finished"
    elif verdict:
        status.state, status.detail = "stopped", _STOPPED_BY.get(verdict, f"It was ended by {verdict}.")
    elif progress.last_step_at is None:
        status.detail = "It is starting, and has not trained a step yet."
    else:
        status.findings += _worries(progress, time.time() - progress.last_step_at)
    status.updated = end.time if end else progress.updated
    status.running_s = progress.earlier_running_s + max(0.0, status.updated - progress.started)
    status.training_share = min(1.0, progress.training_s / status.running_s) if status.running_s > 0 else None
    return status


def is_alive(attempt: Attempt, progress: Progress) -> bool:
    """Tells whether rank 0 is still there. A frozen one has no heartbeat, but keeps the folder's lock."""
    if progress.process_space == process_space() and not Path("/proc", str(progress.pid)).exists():
        return False
    if time.time() - progress.updated < _SILENT_S:
        return True
    job = holder(attempt.run_dir)
    return job is not None and job.since < progress.updated


def _figures(attempt: Attempt, progress: Progress) -> Status:
    return Status(
        str(attempt.run_dir),
        "running",
        step=progress.step,
        max_steps=progress.max_steps,
        loss=progress.loss,
        step_s=progress.step_s,
        tokens_per_s_per_gpu=progress.tokens_per_s_per_gpu,
        planned_step_s=progress.planned_step_s,
        planned_tokens_per_s_per_gpu=progress.planned_tokens_per_s_per_gpu,
        restarts=progress.restarts,
        last_failure=progress.last_failure,
        slurm_job=progress.slurm_job,
        logs=progress.logs,
    )


def _worries(progress: Progress, idle_s: float) -> list[Finding]:
    worries = []
    if nan := nan_in_loss(progress):
        worries.append(warning("loss-not-finite", f"{nan.summary} End the job. {nan.advice}"))
    if idle_s > max(_STALLED_S, _STALLED_STEPS * (progress.step_s or 0)):
        message = f"No step has ended for {idle_s / 60:,.0f} minutes. Unless it is validating or saving, it hangs."
        worries.append(warning("run-stalled", f"{message} Set step_timeout_s to end a hang sooner."))
    return worries


def _waiting_for(late: LateNodes, status: Status) -> Status:
    status = replace(status, logs=late.logs, slurm_job=None, updated=late.started)
    if time.time() < late.waits_until and not what_was_said(read_logs(late.logs, late.launch), 0).is_over:
        return replace(status, state="running", cause=None, detail=f"It is waiting for {name_some(late.nodes)}.")
    return replace(status, state="failed", cause=missing_nodes(late), detail=None)


def _way_out(path: Path) -> str:
    marks = (STATUS_FOLDER, RECORD_FILE)
    runs = sorted(str(each) for each in path.iterdir() if any(os.path.exists(each / mark) for mark in marks))  # noqa: PTH110
    if runs:
        return f"Name one of the runs in it: {name_some(runs, most=8)}."
    return "Name a run's folder, dir/name. A job that is still in the queue has written nothing yet."
