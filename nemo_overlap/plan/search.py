"""Ranks the layouts that are valid and fit, by estimated step time."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_overlap.plan.context_options import Wish, granted_context, wish_of
from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.estimate.candidates import candidates
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.memory import estimate_memory, fits, host_holds_offload
from nemo_overlap.plan.estimate.overlaps import Overlaps, usual_context, usual_overlaps
from nemo_overlap.plan.estimate.step_time import step_from_layer
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.job_rules import why_not_fsdp
from nemo_overlap.plan.layout import Layout, make_layout
from nemo_overlap.plan.layout_rules import is_valid


def search(
    job: Job, gpu: Gpu, pins: Mapping[str, Any], top: int | None = None, context_keys: Mapping[str, Any] | None = None
) -> list[Layout]:
    """Best first. Recompute and offload appear only where a layout needs them, each with the fewest layers that do.

    With `context_keys` (a request's `context`), only layouts that can run as those ask, unless there is none.
    """
    if top is not None and top < 1:
        return []
    wish = wish_of(context_keys or {})
    # Nothing has measured an all-to-all's price, so it does not choose CP. At a pinned CP it needs its memory.
    priced = wish != Wish() or (pins.get("cp", 1) > 1 and job.knobs.cp_comm_type is None)
    if priced and (granting := _ranked(job, gpu, pins, top, partial(granted_context, wish, job, gpu))):
        return granting
    return _ranked(job, gpu, pins, top, partial(usual_context, job))


def _ranked(
    job: Job, gpu: Gpu, pins: Mapping[str, Any], top: int | None, context_for: Callable[[Layout], Context | None]
) -> list[Layout]:
    rated = with_rates(gpu)
    ranked: list[tuple[float, int, int, Layout]] = []

    def beaten(step_s: float) -> bool:
        return top is not None and len(ranked) >= top and step_s > ranked[top - 1][0]

    for least_s, position, values, context, layer, pp, vp in sorted(candidates(job, rated, pins, context_for)):
        if beaten(least_s):
            break  # and so is every later one
        for fsdp in _fsdp_choices(job, pins, values["tp"], pp):
            layout = make_layout(job, {**values, "pp": pp, "vp": vp, "fsdp": fsdp, **pins})
            overlaps = usual_overlaps(job, gpu, layout, context)
            # Saving memory only adds time, so this spares most layouts the memory model.
            if top and len(ranked) >= top and beaten(step_from_layer(job, rated, layout, overlaps, layer).step_s):
                continue
            if not is_valid(job, layout):
                continue
            for way, fitting in enumerate(_ways_to_fit(job, gpu, layout, overlaps, pins)):
                same_layer = (fitting.recompute == "selective") == (layout.recompute == "selective")
                step_s = _step_s(job, rated, fitting, overlaps, layer if same_layer else None)
                insort(ranked, (step_s, position, 3 * fsdp + way, fitting))
    return [layout for *_, layout in ranked[:top]]


def fit_to_memory(job: Job, gpu: Gpu, layout: Layout, pins: Mapping[str, Any]) -> Layout:
    """With the fewest recomputed or offloaded layers that fit, whichever is faster; unchanged if none do or need to."""
    overlaps, rated = usual_overlaps(job, gpu, layout), with_rates(gpu)
    ways = _ways_to_fit(job, gpu, layout, overlaps, pins)
    return min(ways, key=lambda way: _step_s(job, rated, way, overlaps), default=layout)


def _step_s(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, layer: LayerTime | None = None) -> float:
    layer = layer or layer_time(job, gpu, layout, overlaps.tp, FITTED, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer).step_s


def _ways_to_fit(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, pins: Mapping[str, Any]) -> Iterator[Layout]:
    def fitting(candidate: Layout) -> bool:
        return fits(estimate_memory(job, gpu, candidate, overlaps), gpu)

    def allowed(candidate: Layout) -> bool:
        savers = ("recompute", "recompute_layers", "offload_layers")
        kept = all(getattr(candidate, name) == getattr(layout, name) for name in savers if name in pins)
        return kept and is_valid(job, candidate)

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
            fewest = saving(1 + bisect_left(range(1, most), True, key=lambda layers: fitting(saving(layers))))
            if allowed(fewest) and host_holds_offload(job, fewest):
                yield fewest


def _fsdp_choices(job: Job, pins: Mapping[str, Any], tp: int, pp: int) -> Iterable[bool]:
    if "fsdp" in pins:
        return [pins["fsdp"]]
    return [False, True] if pp == 1 and job.gpus > tp and not (job.model.experts or why_not_fsdp(job)) else [False]
