"""Prices the algorithms of context parallelism against each other."""

from collections.abc import Iterable

from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import layer_time
from nemo_overlap.plan.estimate.links import on_nvlink
from nemo_overlap.plan.estimate.memory import estimate_memory, fits
from nemo_overlap.plan.estimate.overlaps import usual_overlaps
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout

# The ring is what NVIDIA's runs use and what the time model was fitted to, so it gives way only to a gain
# beyond that model's error.
CLEAR_GAIN = 1.10


def ulysses_degrees(job: Job, layout: Layout) -> list[int]:
    """The all-to-all sizes that can run: each member must get whole KV heads."""
    kv_heads = job.model.kv_heads
    sizes = range(2, min(layout.cp, kv_heads) + 1)
    return [1, *(size for size in sizes if layout.cp % size == 0 and kv_heads % (layout.tp * size) == 0)]


def near_degrees(job: Job, gpu: Gpu, layout: Layout, degrees: Iterable[int]) -> list[int]:
    """Those whose all-to-all stays on NVLink. It blocks, so on any other link its whole time is lost."""
    return [size for size in degrees if size == 1 or on_nvlink(job, gpu, size * layout.tp)]


def layer_s(job: Job, gpu: Gpu, layout: Layout, context: Context) -> float:
    """One layer, forward and backward: good for comparing contexts, whatever the plan's other settings."""
    return layer_time(job, with_rates(gpu), layout, True, FITTED, context).whole


def fastest(job: Job, gpu: Gpu, layout: Layout, options: list[Context]) -> Context:
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: layer_s(job, gpu, layout, option) * CLEAR_GAIN ** (option.ulysses > 1))


def fitting(job: Job, gpu: Gpu, layout: Layout, options: list[Context]) -> list[Context]:
    """An all-to-all keeps more activations than the ring for which the layout may have been chosen."""
    memory = (estimate_memory(job, gpu, layout, usual_overlaps(job, gpu, layout, option)) for option in options)
    return [option for option, needed in zip(options, memory, strict=True) if fits(needed, gpu)] or options


def auto_degrees(job: Job, gpu: Gpu, layout: Layout) -> list[int]:
    """What `auto` chooses from."""
    # Fine-tuning may pack its sequences, which TE's hybrid refuses; and an unusual model has no price.
    if job.adapters or job.ragged_batches or not job.model.plain:
        return [1]
    degrees = ulysses_degrees(job, layout)
    if job.knobs.window_size:  # of these algorithms, TE slides a window only in Ulysses
        return [layout.cp if layout.cp in degrees else 1]
    return near_degrees(job, gpu, layout, degrees)
