"""Checks that a Slurm job can write its folder, keep its checkpoints, and save before it is stopped."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plugins.images import image_of
from nemo_overlap.plugins.slurm_options import SlurmTask
from nemo_overlap.versions import IMAGE

_JOB_FOLDER = "/nemo_run"  # in a container; each submission has a new one
_JOB_FOLDER_AS_SOURCE = "/$nemo_run"


class _Mount(NamedTuple):
    written: str
    source: str
    target: PurePosixPath
    read_only: bool

    @classmethod
    def parse(cls, written: str) -> "_Mount":
        """Reads pyxis's SOURCE[:TARGET[:FLAG+FLAG...]]."""
        source, target, flags = [*written.split(":"), "", ""][:3]
        return cls(written, source, PurePosixPath(target or source), "ro" in flags.split("+"))


def findings_for(task: SlurmTask, job: Job, lead_s: int, marks_its_end: bool) -> Iterator[Finding]:
    """Checks one task. `marks_its_end` tells whether the recipe has the callback that ft_launcher needs."""
    if job.run_dir:
        yield from _folder_findings(task, job, PurePosixPath(job.run_dir))
    if not job.saves:
        return
    limit = task.on_sbatch("time")
    if limit and 0 < seconds_of(limit.value) < lead_s + 60:
        message = f"The time limit {limit.value} leaves next to nothing before saving starts, {lead_s} s ahead of it."
        yield warning("time-limit-short", f"{message} Raise the executor's time, or lower save_lead_s.")
    yield from _launcher_findings(task, job.gpus_per_node, lead_s, marks_its_end)


def _folder_findings(task: SlurmTask, job: Job, folder: PurePosixPath) -> Iterator[Finding]:
    contained = image_of(task.executor, task.index) is not None
    mount = _mount_of(task, folder) if contained else None
    if mount and mount.read_only:
        message = f"The job writes to {job.run_dir!r}, but {mount.written!r} in container_mounts is read-only."
        yield error("dir-read-only", f"{message} Remove its `ro`, or set dir to a folder on another mount.")
    in_job_folder = folder.is_relative_to(_JOB_FOLDER) or (mount and mount.source.startswith(_JOB_FOLDER_AS_SOURCE))
    if job.saves and (not folder.is_absolute() or in_job_folder or (contained and not mount)):
        message = f"The next submission would not find the checkpoints in {job.run_dir!r}."
        yield error("dir-not-kept", f"{message} Make dir an absolute path, in one of the container_mounts if any.")


def _mount_of(task: SlurmTask, folder: PurePosixPath) -> _Mount | None:
    """Returns the innermost mount that holds the folder."""
    lists = [*task.own.container_mounts, *(option.value for option in task.on_srun("container-mounts"))]
    mounts = [_Mount.parse(written) for each in lists for written in each.split(",") if written]
    holding = [mount for mount in reversed(mounts) if folder.is_relative_to(mount.target)]
    return max(holding, key=lambda mount: len(mount.target.parts), default=None)


def _launcher_findings(task: SlurmTask, ranks: int, lead_s: int, marks_its_end: bool) -> Iterator[Finding]:
    use_srun = f"Remove the executor's launcher and set ntasks_per_node={ranks}, so that srun starts each rank"
    use_the_plugin = (
        f"{use_srun}, or list NeMo's FaultTolerancePlugin before ours, with num_job_retries_on_failure=1 or more."
    )
    if task.launcher == "torchrun":
        message = (
            f"When the job is preempted, the torchrun of {IMAGE} kills the ranks after 30 s, and saving may take "
            f"{lead_s} s. A stop at the time limit is not affected."
        )
        yield warning("save-cut-short", f"{message} {use_srun}.")
    elif task.launcher == "ft" and not task.executor.retries:
        message = (
            "With ft_launcher and retries=0, NeMo-Run's script ends a requeued job at once, so this cannot resume."
        )
        yield error("cannot-requeue", f"{message} {use_the_plugin}")
    elif task.launcher == "ft" and not marks_its_end:
        message = "With ft_launcher, NeMo-Run requeues a finished job for ever unless FaultToleranceCallback is in it."
        yield warning("cannot-requeue", f"{message} {use_the_plugin}")


def seconds_of(limit: Any) -> int:
    """Converts a time limit in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. No limit gives 0."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit))):
        return 0
    fields = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return 86_400 * int(match[1] or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
