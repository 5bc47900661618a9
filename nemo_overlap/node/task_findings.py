"""What only a running task can tell: its CPUs, how long its torchrun lets a save take, and what its folder holds."""

import os
import sys
from collections.abc import Iterator

from nemo_overlap.node.binding import is_one_rank
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.plan.estimate.memory import GIB, estimate_memory
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.hardware import CPU
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.sources import find_source

_SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_LIBRARIES_GIB = 1
_SCORE_BYTES = 16  # the emulated attention writes out four fp32 matrices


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


def in_this_machines_memory(plan: Plan) -> Iterator[Finding]:
    """Checks a job that computes at full size on the emulated GPU, whose every rank holds what a GPU would."""
    job, layout = plan.job, plan.layout
    if not (job.full_size and job.is_modelled and plan.ok):
        return
    peak_gib = estimate_memory(job, CPU, layout, overlaps_in_force(job, layout, plan.overlap, plan.context)).total_gib
    scores = layout.tokens_per_micro_batch(job) * job.seq_length * job.model.heads / layout.tp
    needed_gib = job.gpus_per_node * (peak_gib + _SCORE_BYTES * scores / GIB + _LIBRARIES_GIB)
    present_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    if needed_gib > present_gib:
        report = error if job.memory_check else warning
        yield report(
            "out-of-memory",
            f"emulate=True computes at full size, for which {job.gpus_per_node} rank(s) need about {needed_gib:.0f} "
            f"GiB, and this machine has {present_gib:.0f}. Add rehearse=True to train a small model, or try the full "
            "size without computing, with `nemo-overlap preflight`.",
        )


def _torchrun_can_wait() -> bool:
    torch = find_source("torch")
    return torch is not None and _SHUTDOWN_TIMEOUT in (torch.read("distributed/launcher/api.py") or "")
