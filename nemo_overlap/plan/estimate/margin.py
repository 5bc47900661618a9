"""The memory that a long run leaves unused, and the least gain for which it takes more."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job

DEFAULT_SHARE = 0.06  # of the GPU's memory: just over the memory model's worst error on the traced peaks
LEAST_GAIN = 0.01
NEGLIGIBLE_GIB = 1.0  # not worth giving up any speed for


class Cost(NamedTuple):
    seconds: float
    gib: float


def spare_gib(job: Job, gpu: Gpu) -> float:
    """Returns the margin, which comes on top of the room for CUDA, NCCL and fragmentation."""
    if job.spare_memory_gib is not None:
        return job.spare_memory_gib
    return ceil(DEFAULT_SHARE * gpu.memory_gib) if job.writes_checkpoints else 0


def is_thrifty(job: Job, gpu: Gpu) -> bool:
    """Tells whether the job takes more memory only for a gain of at least LEAST_GAIN."""
    return bool(gpu.memory_gib and spare_gib(job, gpu))


def is_small_gain(faster_s: float, slower_s: float) -> bool:
    return slower_s < faster_s * (1 + LEAST_GAIN)


def is_poor_trade(faster: Cost, leaner: Cost) -> bool:
    return faster.gib > leaner.gib + NEGLIGIBLE_GIB and is_small_gain(faster.seconds, leaner.seconds)


def with_asked_margin_only(job: Job) -> Job:
    """Returns the job without the default margin, which never decides whether it can run."""
    return replace(job, spare_memory_gib=job.spare_memory_gib or 0)


def with_shrinking_margins(job: Job, gpu: Gpu) -> Iterator[Job]:
    """Yields the job, and then the same with less and less margin, for a choice that has nothing to keep all of it."""
    yield job
    if margin := spare_gib(job, gpu):
        for share in (1 / 2, 1 / 4, 0):
            yield replace(job, spare_memory_gib=margin * share)
