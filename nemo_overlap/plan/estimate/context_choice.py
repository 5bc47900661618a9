"""Prices the algorithms of context parallelism against each other."""

from collections.abc import Iterable

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import layer_time
from nemo_overlap.plan.estimate.links import on_nvlink
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

# The ring is what NVIDIA's runs use and what the time model was fitted to, so it gives way only to a gain
# beyond that model's error.
CLEAR_GAIN = 1.10


def ulysses_degrees(job: Job, layout: Layout) -> list[int]:
    """Lists the all-to-all sizes that can run: each member must get whole KV heads."""
    kv_heads = job.model.kv_heads
    sizes = range(2, min(layout.cp, kv_heads) + 1)
    return [1, *(size for size in sizes if layout.cp % size == 0 and kv_heads % (layout.tp * size) == 0)]


def near_degrees(job: Job, gpu: Gpu, layout: Layout, degrees: Iterable[int]) -> list[int]:
    """Keeps the sizes whose all-to-all stays on NVLink. It blocks, so on any other link its whole time is lost."""
    return [size for size in degrees if size == 1 or on_nvlink(job, gpu, size * layout.tp)]


def layer_s(job: Job, gpu: Gpu, layout: Layout, context: ContextParallelPlan) -> float:
    """Times one layer, forward and backward. It compares algorithms, whatever the plan's other settings."""
    return layer_time(job, with_rates(gpu), layout, True, FITTED, context).whole


def fastest(job: Job, gpu: Gpu, layout: Layout, options: list[ContextParallelPlan]) -> ContextParallelPlan:
    def handicapped_s(option: ContextParallelPlan) -> float:
        return layer_s(job, gpu, layout, option) * (CLEAR_GAIN if option.ulysses > 1 else 1)

    return options[0] if len(options) == 1 else min(options, key=handicapped_s)


def auto_degrees(job: Job, gpu: Gpu, layout: Layout) -> list[int]:
    """Lists the all-to-all sizes that `auto` chooses from."""
    # Fine-tuning may pack its sequences, which TE's hybrid refuses; and an unusual model has no price.
    if job.adapters or job.ragged_batches or not job.model.is_standard_transformer:
        return [1]
    degrees = ulysses_degrees(job, layout)
    if job.config.window_size:  # of these algorithms, TE slides a window only in Ulysses
        return [layout.cp if layout.cp in degrees else 1]
    return near_degrees(job, gpu, layout, degrees)
