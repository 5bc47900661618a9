"""What we add to a Slurm job's batch script, and what we check of its executor."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plugins.executors import for_sbatch
from nemo_overlap.training.requeue import DEADLINE_VARIABLE, MARKER_VARIABLE

_BEGIN, _END = "# nemo-overlap: begin", "# nemo-overlap: end"
_SLIDER = 'srun --ntasks="$SLURM_NNODES" --ntasks-per-node=1 sudo nvidia-smi boost-slider --vboost {}'
_THIS_JOB = 'squeue --noheader --jobs "$SLURM_JOB_ID" --format'


def add_lines(executor: Any, vboost: bool, requeue: bool) -> None:
    """Adds our lines. NeMo-Run has a place only before the job, so what must follow it goes into a trap."""
    before, after = [], []
    if vboost:
        before.append(_SLIDER.format(1))
        after.append(_SLIDER.format(0))
    if requeue:
        folder = shlex.quote(str(PurePosixPath(executor.tunnel.job_dir, PurePosixPath(executor.job_dir).name)))
        marker = "requeue-${SLURM_JOB_ID}-${SLURM_RESTART_COUNT:-0}"
        before += [
            f"export {DEADLINE_VARIABLE}=$(SLURM_TIME_FORMAT=%s {_THIS_JOB} %e)",
            f"export {MARKER_VARIABLE}=/nemo_run/{marker}",
            "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}  # time to save on SIGTERM",
        ]
        # A cancelled job saves too, but is no longer RUNNING, and must stay cancelled.
        wanted = f'[ -e {folder}/{marker} ] && [ "$({_THIS_JOB} %T)" = RUNNING ]'
        after.append(f'if {wanted}; then scontrol requeue "$SLURM_JOB_ID"; fi')
    users = re.sub(f"\n{_BEGIN}\n.*{_END}\n", "", executor.setup_lines or "", flags=re.DOTALL)
    if before:
        lines = [_BEGIN, "nemo_overlap_at_exit() {", *after, "}", "trap nemo_overlap_at_exit EXIT", *before, _END]
        executor.setup_lines = "\n".join([users, *lines, ""])


def findings_for(executor: Any, job: Job, lead_s: int) -> Iterator[Finding]:
    networks = f"{executor.network} {(executor.additional_parameters or {}).get('network')}"
    if job.config.use_sharp and "sharp" not in networks:
        message = "SHARP is on, but Slurm was not asked for it. Set the executor's network='sharp'."
        yield error("sharp-not-requested", message)
    if job.saves and job.run_dir:
        folder = PurePosixPath(job.run_dir)
        mounts = [mount.split(":")[:2][-1] for mount in executor.container_mounts]  # SOURCE[:TARGET[:FLAGS]]
        mounted = not executor.container_image or any(folder.is_relative_to(mount) for mount in mounts)
        if not (folder.is_absolute() and mounted) or folder.is_relative_to("/nemo_run"):
            message = f"The next submission would not find the checkpoints in {job.run_dir!r}."
            yield error("dir-not-kept", f"{message} Make dir an absolute path, in one of the container_mounts if any.")
    if job.saves and 0 < _seconds(executor.time) < lead_s + 60:
        message = f"The time limit {executor.time} leaves next to nothing before saving starts, {lead_s} s ahead of it."
        yield warning("time-limit-short", f"{message} Raise the executor's time, or lower save_lead_s.")
    if executor.packager.symlink_from_remote_dir:
        yield note("not-shipped", "With symlink_from_remote_dir nothing is shipped. Install nemo-overlap there.")
    literal = [name for name, value in executor.env_vars.items() if "$''" in for_sbatch(name, value)]
    if literal and JOB_VARIABLE not in executor.env_vars:
        message = f"The `$` in {', '.join(literal)} reaches the job as text. To expand it, export it in setup_lines."
        yield note("literal-dollar", message)


def _seconds(limit: Any) -> int:
    """Converts a time limit in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. No limit gives 0."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit))):
        return 0
    fields = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return 86_400 * int(match[1] or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
