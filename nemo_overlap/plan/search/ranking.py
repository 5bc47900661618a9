"""Ranks the layouts that are valid and fit with the job's margin, by estimated step time."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.margin import with_shrinking_margins
from nemo_overlap.plan.estimate.memory import estimate_memory, host_holds_offload, keeps_margin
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
from nemo_overlap.plan.search.candidates import Candidate, ContextFor, candidates

_MEMORY_SAVERS = (Layout.recompute, Layout.recompute_layers, Layout.offload_layers)
_SIZES: tuple[Setting[Any], ...] = (Layout.tp, Layout.pp, Layout.cp, Layout.ep, Layout.etp, Layout.fsdp)
_NOT_FITTED = -1


class _Entry(NamedTuple):
    """A layout in the queue. The first five fields order it, and no two entries share them all."""

    conflicts: bool
    step_s: float
    position: int
    fsdp: bool
    way_to_fit: int  # _NOT_FITTED until the memory model has seen it; `step_s` is a lower bound till then
    layout: Layout
    overlaps: Overlaps
    layer: LayerTime


def search(job: Job, hardware: Hardware, request: Request) -> Iterator[Layout]:
    """Yields layouts that keep the request's pins, fastest first. Each is estimated only when its turn nears.

    Recompute and offload appear only where a layout needs them, each with the fewest layers that do. A layout whose
    schedule conflicts with the request's overlap settings comes after all others. One that cannot run context
    parallelism as asked appears only if none can.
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
    return layout_pins(vp=1) if job.fp8 else layout_pins(vp=1, micro_batch_size=1)  # FP8 may need more rows


def _ranked(job: Job, hardware: Hardware, request: Request, context_for: ContextFor) -> Iterator[Layout]:
    rated, pins = with_rates(hardware.gpu), request.layout
    queue: list[_Entry] = []

    def add(candidate: Candidate) -> None:
        for fsdp in _fsdp_choices(job, pins, candidate):
            layout = make_layout(job, candidate.sizes | layout_pins(pp=candidate.pp, vp=candidate.vp, fsdp=fsdp) | pins)
            if is_valid(job, layout):
                overlaps, conflicts = expected_overlaps(job, hardware, request, layout, candidate.context)
                deferred = layout.micro_batches(job) if may_defer(job, request) else 0
                at_best = replace(overlaps, deferred_micro_batches=deferred)
                seconds = step_s(job, rated, layout, at_best, candidate.layer)
                entry = _Entry(
                    conflicts, seconds, candidate.position, fsdp, _NOT_FITTED, layout, overlaps, candidate.layer
                )
                heapq.heappush(queue, entry)

    def fit(entry: _Entry) -> None:
        for way, layout in enumerate(_ways_to_fit(job, hardware.gpu, entry.layout, entry.overlaps, pins)):
            same_layer = (layout.recompute == "selective") == (entry.layout.recompute == "selective")
            overlaps, _ = expected_overlaps(job, hardware, request, layout, entry.overlaps.context, fitted=True)
            seconds = step_s(job, rated, layout, overlaps, entry.layer if same_layer else None)
            heapq.heappush(queue, entry._replace(step_s=seconds, way_to_fit=way, layout=layout))

    def ahead_of(conflicts: bool, seconds: float) -> Iterator[Layout]:
        while queue and (queue[0].conflicts, queue[0].step_s) < (conflicts, seconds):
            entry = heapq.heappop(queue)
            if entry.way_to_fit == _NOT_FITTED:
                fit(entry)
            else:
                yield entry.layout

    for candidate in sorted(candidates(job, replace(hardware, gpu=rated), request, context_for)):
        yield from ahead_of(False, candidate.least_s)  # no later candidate can beat these
        add(candidate)
    yield from ahead_of(True, inf)


def fit_to_memory(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Layout:
    """Adds the fewest recomputed or offloaded layers that fit, whichever is faster; none if none do or need to."""
    overlaps, rated = expected_overlaps(job, hardware, request, layout).overlaps, with_rates(hardware.gpu)
    ways = _ways_to_fit(job, hardware.gpu, layout, overlaps, request.layout)
    return min(ways, key=lambda way: step_s(job, rated, way, overlaps), default=layout)


def step_s(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, layer: LayerTime | None = None) -> float:
    layer = layer or layer_time(job, gpu, layout, overlaps.tp, FITTED, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer).step_s


def _ways_to_fit(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, pins: Pins) -> Iterator[Layout]:
    def fitting(candidate: Layout) -> bool:
        return keeps_margin(job, gpu, estimate_memory(job, gpu, candidate, overlaps))

    def allowed(candidate: Layout) -> bool:
        keeps_pins = all(saver.of(candidate) == saver.of(layout) for saver in _MEMORY_SAVERS if saver in pins)
        return keeps_pins and is_valid(job, candidate)

    def recomputing(layers: int) -> Layout:
        return replace(layout, recompute="full", recompute_layers=layers, offload_layers=0)

    def offloading(layers: int) -> Layout:
        return replace(layout, recompute="none", recompute_layers=0, offload_layers=layers)

    if fitting(layout):
        yield layout
        return
    # Fused attention keeps no scores, so selective recompute has nothing to save there.
    if not job.te_layers:
        selective = replace(layout, recompute="selective", recompute_layers=0, offload_layers=0)
        if allowed(selective) and fitting(selective):
            yield selective
    most_offloaded = job.model.layers - 1 if layout.pp == 1 else 0
    for saving, most in ((recomputing, layout.layers_per_chunk(job)), (offloading, most_offloaded)):
        if most and fitting(saving(most)):
            too_few = bisect_left(range(1, most), True, key=lambda layers: fitting(saving(layers)))
            fewest = saving(too_few + 1)
            if allowed(fewest) and host_holds_offload(job, fewest):
                yield fewest


def _fsdp_choices(job: Job, pins: Pins, candidate: Candidate) -> list[bool]:
    if Layout.fsdp in pins:
        return [pins[Layout.fsdp]]
    has_replicas = job.gpus > candidate.sizes[Layout.tp]
    if candidate.pp == 1 and has_replicas and not job.model.experts and not why_not_fsdp(job):
        return [False, True]
    return [False]
