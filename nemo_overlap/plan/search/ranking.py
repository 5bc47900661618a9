"""Ranks the layouts that are valid and fit with the job's margin, by estimated step time."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, product
from math import inf
from typing import Any, NamedTuple

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.margin import is_small_gain, with_shrinking_margins
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.step_time import step_from_layer
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan, ContextParallelRequest
from nemo_overlap.plan.records.hardware import Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, layout_pins, make_layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.context_limits import algorithm_error, configured_context, slides_window
from nemo_overlap.plan.rules.context_options import granted_context
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps, may_defer
from nemo_overlap.plan.rules.layout_validity import is_valid
from nemo_overlap.plan.rules.nemo_quirks import why_not_fsdp
from nemo_overlap.plan.search.candidates import Candidate, ContextFor, candidates, pipeline_choices
from nemo_overlap.plan.search.savers import ways_to_fit

_SIZES: tuple[Setting[Any], ...] = (Layout.tp, Layout.pp, Layout.cp, Layout.ep, Layout.etp, Layout.fsdp)


class _Entry(NamedTuple):
    """A layout in the queue. The first four fields order it, and no two entries share them all."""

    conflicts: bool
    step_s: float
    position: int
    serial: int
    fitted: bool  # the memory model has seen it; `step_s` is a lower bound till then
    layout: Layout
    overlaps: Overlaps
    layer: LayerTime


def search(job: Job, hardware: Hardware, request: Request) -> Iterator[Layout]:
    """Yields layouts that keep the request's pins, fastest first. Each is estimated only when its turn nears.

    Recompute and offload appear only where a layout needs them, each with the least that does. Of the balanced splits
    of one pipeline, only the fastest appears. A layout whose schedule conflicts with the request's overlap settings
    comes after all others. One that cannot run context parallelism as asked appears only if none can.
    """
    asked = request.context_parallel

    def as_asked(layout: Layout) -> ContextParallelPlan | None:
        context = granted_context(asked, job, hardware.gpu, layout)
        return None if context is None or algorithm_error(job, layout, context) else context

    def as_configured(layout: Layout) -> ContextParallelPlan | None:
        context = configured_context(job, layout) or ContextParallelPlan(layout.cp)
        return None if algorithm_error(job, layout, context) else context

    # Nothing has measured an all-to-all's price, so it does not choose CP. At a pinned CP it needs its memory, and a
    # sliding window has no ring to take in its place.
    prices_all_to_all = request.layout[Layout.cp] > 1 or slides_window(job)
    if asked != ContextParallelRequest() or (prices_all_to_all and job.config.cp_comm_type is None):
        granting = _ranked(job, hardware, request, as_asked)
        if first := next(granting, None):
            yield first
            yield from granting
            return
    yield from _ranked(job, hardware, request, as_configured)


def usable_layouts(job: Job, hardware: Hardware, request: Request) -> Iterator[Layout]:
    """Searches. Of a margin that nobody asked for, it gives up as much as it must to find anything."""
    margins = [job] if job.spare_memory_gib else with_shrinking_margins(job, hardware.gpu)
    if lenient := next((each for each in margins if has_layout(each, hardware, request)), None):
        yield from search(lenient, hardware, request)


def has_layout(job: Job, hardware: Hardware, request: Request) -> bool:
    """Tells whether `search` finds anything. Where it does not, this is many times quicker."""
    if not request.layout.without(_SIZES):  # a pinned recompute_layers, say, saves more at a higher VP
        request = request.with_fallbacks(_most_modest(job))
    return any(search(job, hardware, request))


def _most_modest(job: Job) -> Pins:
    """Returns pins such that, wherever a layout is valid and fits, so is the one with these."""
    return layout_pins(vp=1) if job.quantised else layout_pins(vp=1, micro_batch_size=1)  # FP8 may need more rows


def _ranked(job: Job, hardware: Hardware, request: Request, context_for: ContextFor) -> Iterator[Layout]:
    rated, pins = with_rates(hardware.gpu), request.layout
    queue: list[_Entry] = []
    serial = count()
    balanced: set[int] = set()  # the candidates whose best split has been yielded

    def entry_for(candidate: Candidate, layout: Layout) -> _Entry:
        overlaps, conflicts = expected_overlaps(job, hardware, request, layout, candidate.context)
        deferred = layout.micro_batches(job) if may_defer(job, request) else 0
        ep = layout.ep > 1 and (layout.pp == 1 or layout.interleaved)
        every = replace(overlaps, deferred_micro_batches=deferred, ep=ep, warmup_flush=overlaps.p2p)
        seconds = step_from_layer(job, rated, layout, every, candidate.layer, at_best=True).step_s
        return _Entry(conflicts, seconds, candidate.position, next(serial), False, layout, overlaps, candidate.layer)

    def add(candidate: Candidate) -> None:
        for pipeline, fsdp in product(pipeline_choices(job, pins, candidate), _fsdp_choices(job, pins, candidate)):
            layout = make_layout(job, candidate.sizes | pipeline | layout_pins(fsdp=fsdp) | pins)
            if not is_valid(job, layout):
                continue
            heapq.heappush(queue, whole := entry_for(candidate, layout))
            for by_rack in (entry_for(candidate, each) for each in _sharded_by_rack(job, hardware.gpu, layout, pins)):
                if not is_small_gain(by_rack.step_s, whole.step_s):
                    heapq.heappush(queue, by_rack)

    def fit(entry: _Entry) -> None:
        for layout in ways_to_fit(job, hardware.gpu, entry.layout, entry.overlaps, pins):
            context, layer = entry.overlaps.context, entry.layer
            if layout.recompute_modules != entry.layout.recompute_modules:
                layer = layer_time(job, rated, layout, entry.overlaps.tp, FITTED, context)
            overlaps, conflicts = expected_overlaps(job, hardware, request, layout, context, fitted=True, layer=layer)
            seconds = step_s(job, rated, layout, overlaps, layer)
            fitted = entry._replace(
                conflicts=conflicts, step_s=seconds, serial=next(serial), fitted=True, layout=layout
            )
            heapq.heappush(queue, fitted)

    def ahead_of(conflicts: bool, seconds: float) -> Iterator[Layout]:
        while queue and (queue[0].conflicts, queue[0].step_s) < (conflicts, seconds):
            entry = heapq.heappop(queue)
            if entry.position in balanced:
                continue
            if not entry.fitted:
                fit(entry)
                continue
            if entry.layout.stated_chunks and Layout.pipeline_split not in pins:
                balanced.add(entry.position)
            yield entry.layout

    for candidate in sorted(candidates(job, replace(hardware, gpu=rated), request, context_for)):
        yield from ahead_of(False, candidate.least_s)  # no later candidate can beat these
        add(candidate)
    yield from ahead_of(True, inf)


def fit_to_memory(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Layout:
    """Adds the least recompute or offload that fits, whichever is faster; none if none does or needs to."""
    overlaps, rated = expected_overlaps(job, hardware, request, layout).overlaps, with_rates(hardware.gpu)
    ways = ways_to_fit(job, hardware.gpu, layout, overlaps, request.layout)
    return min(ways, key=lambda way: step_s(job, rated, way, overlaps), default=layout)


def step_s(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, layer: LayerTime | None = None) -> float:
    layer = layer or layer_time(job, gpu, layout, overlaps.tp, FITTED, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer).step_s


def _fsdp_choices(job: Job, pins: Pins, candidate: Candidate) -> list[bool]:
    if Layout.fsdp in pins:
        return [pins[Layout.fsdp]]
    has_replicas = job.gpus > candidate.sizes[Layout.tp]
    if candidate.pp == 1 and has_replicas and not job.model.experts and not why_not_fsdp(job):
        return [False, True]
    return [False]


def _sharded_by_rack(job: Job, gpu: Gpu, layout: Layout, pins: Pins) -> list[Layout]:
    """Lists the layout with the fewest optimizer instances that each fit in one NVLink rack, if it spans several."""
    span = layout.replicas * layout.tp
    if Layout.optimizer_instances in pins or not (gpu.rack_scale and job.distributed_optimizer):
        return []
    fewest = -(-span // gpu.nvlink_domain)
    counts = range(fewest, min(2 * fewest + 1, layout.replicas)) if fewest > 1 else ()
    options = (replace(layout, optimizer_instances=each) for each in counts if layout.replicas % each == 0)
    return list(islice((option for option in options if is_valid(job, option)), 1))
