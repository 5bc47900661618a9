"""What only a running task can tell: its CPUs, how long its torchrun lets a save take, and what its folder holds."""

import os
import sys
from collections.abc import Iterator

from nemo_overlap.node.binding import is_one_rank
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.sources import find_source

_SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def on_slurm(job: Job) -> Iterator[Finding]:
    if "SLURM_JOB_ID" not in os.environ:
        return
    cpus = len(os.sched_getaffinity(0))
    if cpus < job.gpus_per_node and not is_one_rank(job):
        message = f"This node's {job.gpus_per_node} ranks share {cpus} CPU(s), so the GPUs will wait for them."
        yield warning("few-cpus", f"{message} Set the executor's exclusive=True, or raise its cpus_per_task.")
    runs_torchrun = "torchrun" in sys.argv  # `job.launcher` counts ft_launcher too, which waits half an hour
    if job.saves and runs_torchrun and not _torchrun_can_wait():
        message = "When the job is preempted, this torchrun kills the ranks after 30 s, even in the middle of a save."
        way_out = f"Remove the executor's launcher and set ntasks_per_node={job.gpus_per_node}."
        yield warning("save-cut-short", f"{message} {way_out}")


def in_its_folder(job: Job) -> Iterator[Finding]:
    if job.recipe and job.run_dir and not job.saves and (saved := whole_checkpoints(job.run_dir)):
        yield warning(
            "not-resumed",
            f"{job.run_dir} holds a run at step {saved[-1].step:,}, but this job is a benchmark, which neither resumes "
            "nor saves. To continue the run, give its data_path and tokenizer again, or its save_every.",
        )


def _torchrun_can_wait() -> bool:
    torch = find_source("torch")
    return torch is not None and _SHUTDOWN_TIMEOUT in (torch.read("distributed/launcher/api.py") or "")
