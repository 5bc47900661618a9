"""Whether a job fits in its GPUs' memory, and what would if it does not."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nemo_overlap.plan.estimate.memory import Memory, estimate_memory, fits
from nemo_overlap.plan.estimate.overlaps import usual_overlaps
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.hardware import CPU, Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import MAX_GPUS
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.search import search


def can_estimate(job: Job, gpu: Gpu) -> bool:
    return job.model.plain and not job.adapters and gpu is not CPU


def usual_memory(job: Job, gpu: Gpu, layout: Layout) -> Memory:
    return estimate_memory(job, gpu, layout, usual_overlaps(job, gpu, layout))


def fits_comfortably(job: Job, gpu: Gpu, layout: Layout) -> bool:
    return fits(usual_memory(job, gpu, layout), gpu)


def may_fit(job: Job, gpu: Gpu, layout: Layout) -> bool:
    return usual_memory(job, gpu, layout).total_gib <= gpu.memory_gib


def memory_findings(job: Job, gpu: Gpu, memory: Memory, advise: bool) -> Iterator[Finding]:
    need = f"An estimated {memory.total_gib:.0f} GiB are needed of the {gpu.memory_gib:.0f} GiB of one {gpu.key}."
    if memory.total_gib > gpu.memory_gib:
        way_out = f"{what_would_work(job, gpu, {})} " if advise else ""
        report = error if job.memory_check else warning
        yield report("out-of-memory", f"{need} {way_out}If you know better, set memory_check=False.")
    elif not fits(memory, gpu):
        way_out = "If it runs out, add recompute_layers or nodes."
        yield warning("memory-tight", f"{need} Little is left for CUDA, NCCL and fragmentation. {way_out}")


def what_would_work(job: Job, gpu: Gpu, pins: Mapping[str, Any]) -> str:
    """A way out: the nearest node counts on which `pins` work, or else a layout without them."""
    if not pins and (best := search(job, gpu, {}, top=1)):
        return f"This would fit: {' '.join(f'{key}={value}' for key, value in launch_keys(best[0]).items())}."
    if pins and not _some_size_allows(job, gpu, pins):
        return what_would_work(job, gpu, {})
    near = range(max(1, job.num_nodes - 4), job.num_nodes + 5)
    far = (2**power for power in range(13))
    counts = sorted({*near, *far} - {job.num_nodes}, key=lambda count: (abs(count - job.num_nodes), count))
    working: list[int] = []
    for count in counts:
        if count * job.gpus_per_node <= MAX_GPUS and search(job.on_nodes(count), gpu, pins, top=1):
            working.append(count)
        if len(working) == 3:
            break
    if working:
        return f"Node counts that work: {', '.join(map(str, sorted(working)))}."
    return what_would_work(job, gpu, {}) if pins else "No node count helps: change seq_length or global_batch_size."


def _some_size_allows(job: Job, gpu: Gpu, pins: Mapping[str, Any]) -> bool:
    """One search in place of twenty: on ample GPUs, whose count and batch divide by whatever the pins need."""
    sizes = math.prod(pins.get(name, 1) for name in ("tp", "pp", "cp", "ep", "etp"))
    ample = job.on_nodes(4096 * sizes * (job.model.layers if "vp" in pins else 1))  # VP 16 of 80 layers needs PP 5
    ample = replace(ample, global_batch_size=ample.gpus * pins.get("micro_batch_size", 1))
    return bool(search(ample, gpu, pins, top=1))


def launch_keys(layout: Layout) -> dict[str, Any]:
    """The keys that pin this layout."""
    keys: dict[str, Any] = {
        name: getattr(layout, name) for name in ("tp", "pp", "vp", "cp", "micro_batch_size", "fsdp")
    }
    if (layout.ep, layout.etp) != (1, layout.tp):
        keys |= {"ep": layout.ep, "etp": layout.etp}
    usual = replace(Layout(layout.gpus), sequence_parallel=layout.tp > 1)
    for name in ("sequence_parallel", "recompute", "recompute_layers", "offload_layers"):
        if getattr(layout, name) != getattr(usual, name):
            keys[name] = getattr(layout, name)
    return keys
