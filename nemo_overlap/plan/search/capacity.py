"""Whether a job fits in its GPUs' memory, and what would if it does not."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nemo_overlap.plan.estimate.margin import spare_gib, with_asked_margin_only
from nemo_overlap.plan.estimate.memory import fits, keeps_margin
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.estimate import Memory
from nemo_overlap.plan.records.hardware import Gpu, Hardware
from nemo_overlap.plan.records.job import MAX_GPUS, Job
from nemo_overlap.plan.records.layout import UNEVEN_STAGES, Layout
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.search.ranking import has_layout, usable_layouts

_CHOSEN_BY_THE_SEARCH = [setting for setting in settings_of(Layout) if setting not in UNEVEN_STAGES]


def memory_findings(job: Job, hardware: Hardware, request: Request, memory: Memory, advise: bool) -> Iterator[Finding]:
    gpu = hardware.gpu
    need = f"An estimated {memory.total_gib:.0f} GiB are needed of the {gpu.memory_gib:.0f} GiB of one {gpu.key}."
    if memory.total_gib > gpu.memory_gib:
        way_out = f"{what_would_work(job, hardware, _with_a_free_layout(request))} " if advise else ""
        report = error if job.memory_check else warning
        yield report("out-of-memory", f"{need} {way_out}If you know better, set memory_check=False.")
    elif job.spare_memory_gib and not keeps_margin(job, gpu, memory):
        left_gib = math.floor(max(0, gpu.memory_gib - memory.with_head_room_gib))
        message = (
            f"{_need_with_head_room(memory, gpu)}, which does not leave spare_memory_gib={job.spare_memory_gib:g}. "
            f"Lower it to {left_gib}, or change the job."
        )
        change = _layout_or_node_counts(job, hardware, _with_a_free_layout(request)) if advise else None
        report = error if job.memory_check else warning
        yield report("spare-memory", f"{message} {change}" if change else message)
    elif not fits(memory, gpu):
        way_out = "If it runs out, add recompute_layers or nodes."
        yield warning("memory-tight", f"{need} Little is left for CUDA, NCCL and fragmentation. {way_out}")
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


def what_would_work(job: Job, hardware: Hardware, request: Request) -> str:
    """Finds a way out: the nearest node counts on which the pinned layout works, or else a layout without the pins."""
    return (
        _layout_or_node_counts(job, hardware, request) or "No node count helps: change seq_length or global_batch_size."
    )


def _layout_or_node_counts(job: Job, hardware: Hardware, request: Request) -> str | None:
    request = replace(request, pins=request.pins.without(settings_of(ContextParallelRequest)))  # never an error
    if request.layout.only(_CHOSEN_BY_THE_SEARCH):
        if _some_size_allows(job, hardware, request) and (advice := _working_node_counts(job, hardware, request)):
            return advice
        request = _with_a_free_layout(request)
    if best := next(usable_layouts(job, hardware, request), None):
        return f"This would fit: {launch_keys(best)}."
    return _working_node_counts(job, hardware, request)


def _with_a_free_layout(request: Request) -> Request:
    return replace(request, pins=request.pins.without(_CHOSEN_BY_THE_SEARCH))


def _working_node_counts(job: Job, hardware: Hardware, request: Request) -> str | None:
    def works(nodes: int) -> bool:
        resized = with_asked_margin_only(job).on_nodes(nodes)
        return resized.gpus <= MAX_GPUS and has_layout(resized, hardware, request)

    near = range(max(1, job.num_nodes - 4), job.num_nodes + 5)
    far = (2**power for power in range(13))
    counts = sorted({*near, *far} - {job.num_nodes}, key=lambda count: (abs(count - job.num_nodes), count))
    working = sorted(islice(filter(works, counts), 3))
    return f"Node counts that work: {', '.join(map(str, working))}." if working else None


def _some_size_allows(job: Job, hardware: Hardware, request: Request) -> bool:
    """Searches once in place of twenty times: on ample GPUs, whose count and batch divide by whatever the pins need."""
    pins = request.layout
    nodes = 4096 * math.prod(pins[size] for size in (Layout.tp, Layout.pp, Layout.cp, Layout.ep, Layout.etp))
    if Layout.vp in pins:
        nodes *= job.model.layers  # VP 16 of 80 layers needs PP 5
    ample = with_asked_margin_only(job).on_nodes(nodes)
    ample = replace(ample, global_batch_size=ample.gpus * pins[Layout.micro_batch_size])
    return has_layout(ample, hardware, request)


def layout_keys(layout: Layout) -> Pins:
    """Returns every key of the layout."""
    return Pins.from_record(layout, SET_BY_USER).only(setting for setting in settings_of(Layout) if setting.parse)


def launch_keys(layout: Layout) -> Pins:
    """Returns the few keys that pin this layout: its sizes, and whatever else is not as usual."""
    keys = layout_keys(layout)
    usual = Layout(layout.gpus, etp=layout.tp, sequence_parallel=layout.tp > 1)
    needed = keys.only([Layout.tp, Layout.pp, Layout.vp, Layout.cp, Layout.micro_batch_size, Layout.fsdp])
    if (layout.ep, layout.etp) != (usual.ep, usual.etp):
        needed |= keys.only([Layout.ep, Layout.etp])
    return needed | keys.only(setting for setting in settings_of(Layout) if setting.of(layout) != setting.of(usual))
