"""Ways out for a job that has no layout, or does not fit. Each works with the rest of the request kept."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nemo_overlap.plan.estimate.margin import with_asked_margin_only
from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import MAX_GPUS, Job
from nemo_overlap.plan.records.layout import END_STAGES, Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.search.layout_keys import keys_to_get
from nemo_overlap.plan.search.ranking import has_layout, usable_layouts

NOTHING_HELPS = "No node count helps: change seq_length or global_batch_size."
_CHOSEN_BY_THE_SEARCH = [setting for setting in settings_of(Layout) if setting not in END_STAGES]
_OF_THE_SCHEDULE = (
    *(OverlapSettings.overlap_p2p_comm, OverlapSettings.batch_p2p_comm),
    *(OverlapSettings.overlap_p2p_comm_warmup_flush, OverlapSettings.ep_overlap),
)


def way_to_fit(job: Job, hardware: Hardware, request: Request) -> str | None:
    """For a valid layout that is too large, another layout comes before other nodes."""
    return (
        _another_layout(job, hardware, request)
        or _node_counts(job, hardware, request)
        or _other_nodes_and_layout(job, hardware, request)
    )


def way_to_a_layout(job: Job, hardware: Hardware, request: Request) -> str | None:
    """For pins that allow no layout, the node counts on which they do come first."""
    return (
        _node_counts(job, hardware, request)
        or _another_layout(job, hardware, request)
        or _other_nodes_and_layout(job, hardware, request)
    )


def _another_layout(job: Job, hardware: Hardware, request: Request) -> str | None:
    layout = _best(job, hardware, _with_a_free_layout(job, request))
    return f"This would fit: {keys_to_get(layout, job, hardware, request)}." if layout else None


def _node_counts(job: Job, hardware: Hardware, request: Request) -> str | None:
    working = sorted(islice(_working_node_counts(job, hardware, request), 3))
    return f"Node counts that work: {', '.join(map(str, working))}." if working else None


def _other_nodes_and_layout(job: Job, hardware: Hardware, request: Request) -> str | None:
    if not request.layout.only(_CHOSEN_BY_THE_SEARCH):
        return None
    free = _with_a_free_layout(job, request)
    for nodes in _working_node_counts(job, hardware, free):
        if layout := _best(resized := job.on_nodes(nodes), hardware, free):
            return f"This would fit: num_nodes={nodes} {keys_to_get(layout, resized, hardware, request)}."
    return None


def _best(job: Job, hardware: Hardware, request: Request) -> Layout | None:
    layout = next(usable_layouts(job, hardware, request), None)
    return None if layout is None or expected_overlaps(job, hardware, request, layout).conflicts else layout


def _with_a_free_layout(job: Job, request: Request) -> Request:
    free = (setting for setting in _CHOSEN_BY_THE_SEARCH if setting.name not in (job.kept_layout or ()))
    return replace(request, pins=request.pins.without(free))


def _working_node_counts(job: Job, hardware: Hardware, request: Request) -> Iterator[int]:
    """Yields them from the nearest."""
    request = replace(request, pins=request.pins.without(settings_of(ContextParallelRequest)))  # never an error
    if not _some_size_allows(job, hardware, request):
        return
    works = _best if request.pins.only(_OF_THE_SCHEDULE) else has_layout
    near = range(max(1, job.num_nodes - 4), job.num_nodes + 5)
    far = (2**power for power in range(13))
    for nodes in sorted({*near, *far} - {job.num_nodes}, key=lambda count: (abs(count - job.num_nodes), count)):
        resized = with_asked_margin_only(job).on_nodes(nodes)
        if resized.gpus <= MAX_GPUS and works(resized, hardware, request):
            yield nodes


def _some_size_allows(job: Job, hardware: Hardware, request: Request) -> bool:
    """Searches once in place of twenty times: on ample GPUs, whose count and batch divide by whatever the pins need."""
    pins = request.layout
    nodes = 4096 * math.prod(pins[size] for size in (Layout.tp, Layout.pp, Layout.cp, Layout.ep, Layout.etp))
    nodes *= pins[Layout.optimizer_instances]
    if Layout.vp in pins or Layout.pp not in pins:
        nodes *= job.model.layers  # VP 16 of 80 layers needs PP 5
    ample = with_asked_margin_only(job).on_nodes(nodes)
    ample = replace(ample, global_batch_size=ample.gpus * pins[Layout.micro_batch_size])
    return has_layout(ample, hardware, request)
