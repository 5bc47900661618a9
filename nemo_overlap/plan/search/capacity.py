"""Whether a job fits in its GPUs' memory."""

import math
from collections.abc import Iterator

from nemo_overlap.plan.estimate.margin import spare_gib
from nemo_overlap.plan.estimate.memory import fits, keeps_margin
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.estimate import Memory
from nemo_overlap.plan.records.hardware import Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.search.advice import NOTHING_HELPS, way_to_fit


def memory_findings(job: Job, hardware: Hardware, request: Request, memory: Memory, advise: bool) -> Iterator[Finding]:
    gpu = hardware.gpu
    need = f"An estimated {memory.total_gib:.0f} GiB are needed of the {gpu.memory_gib:.0f} GiB of one {gpu.key}."
    if memory.total_gib > gpu.memory_gib:
        way_out = f"{way_to_fit(job, hardware, request) or NOTHING_HELPS} " if advise else ""
        # Ragged batches may never reach the length that the estimate takes.
        may_fit = job.ragged_batches and memory.weights + memory.gradients + memory.optimizer < gpu.memory_gib
        report = error if job.memory_check and not may_fit else warning
        yield report("out-of-memory", f"{need} {way_out}If you know better, set memory_check=False.")
    elif job.spare_memory_gib and not keeps_margin(job, gpu, memory):
        left_gib = math.floor(max(0, gpu.memory_gib - memory.with_head_room_gib))
        message = (
            f"{_need_with_head_room(memory, gpu)}, which does not leave spare_memory_gib={job.spare_memory_gib:g}. "
            f"Lower it to {left_gib}, or change the job."
        )
        change = way_to_fit(job, hardware, request) if advise else None
        report = error if job.memory_check else warning
        yield report("spare-memory", f"{message} {change}" if change else message)
    elif not fits(memory, gpu):
        risk = f"The tensors alone take {memory.total_gib:.0f} GiB, so the job may run, and may well run out of memory"
        yield warning("memory-tight", f"{_need_with_head_room(memory, gpu)}. {risk}. Add recompute_layers or nodes.")
    elif not keeps_margin(job, gpu, memory):
        accept = " spare_memory_gib=0 accepts the risk." if request.corrects else ""
        yield warning(
            "spare-memory",
            f"{_need_with_head_room(memory, gpu)}, and a run that saves should leave {spare_gib(job, gpu):g} GiB, in "
            f"case the estimate is low. Add nodes or, if you chose the layout, choose one that needs less.{accept}",
        )


def _need_with_head_room(memory: Memory, gpu: Gpu) -> str:
    return (
        f"With room for CUDA, NCCL and fragmentation, an estimated {memory.with_head_room_gib:.1f} GiB are needed of "
        f"the {gpu.memory_gib:g} GiB of one {gpu.key}"
    )
