"""The sizes worth estimating in a search, each with a lower bound on its step time, so that most need no more."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from math import ceil, inf
from typing import Any, NamedTuple

from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.estimate.activations import chunks_in_flight
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.memory import room_for_layers
from nemo_overlap.plan.estimate.overlaps import usual_overlaps
from nemo_overlap.plan.estimate.step_time import least_step_s
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout, make_layout

LARGEST_GROUP = 64  # of TP, CP or EP, unless pinned
LARGEST_MICRO_BATCH = 8


class Candidate(NamedTuple):
    least_s: float
    position: int  # settles ties, in favour of the smaller sizes
    layer_values: dict[str, int]  # the fields of Layout that `layer` depends on
    context: Context
    layer: LayerTime
    pp: int
    vp: int


def candidates(
    job: Job, gpu: Gpu, pins: Mapping[str, Any], context_for: Callable[[Layout], Context | None]
) -> Iterator[Candidate]:
    """Combinations whose sizes divide what they must. A few may still be invalid, and many do not fit."""
    pipelines, position = _pipelines(job, pins), 0
    uneven = _uneven_stages(job)
    for values, micro_batches in _layer_choices(job, pins, list(pipelines)):
        layout = make_layout(job, {**values, **pins})
        if (context := context_for(layout)) is None:
            continue
        layer = layer_time(job, gpu, layout, usual_overlaps(job, gpu, layout, context).tp, FITTED, context)
        for pp, count in micro_batches.items():
            # The first stage's layers, rounded down: the embedding may take a layer's place.
            layers = job.model.layers // pp - _ends_may_count(job, pins)
            # Without a pipeline, FSDP and offload make room too. Selective recompute changes what a layer keeps.
            bounded = pp > 1 and not uneven and job.te_layers and layers > 0
            room = room_for_layers(job, gpu, layout, pp, layers, context) if bounded else inf
            if room <= 0:
                continue
            for vp in pipelines[pp]:
                if vp > 1 and count < pp:
                    break
                recomputed = 0.0
                if bounded and (excess := layers / vp - room / chunks_in_flight(job, count, pp, vp, 0)) > 0:
                    recomputed = min(1, ceil(excess) * vp * pp / (job.model.layers + 2))
                position += 1
                least_s = least_step_s(job, layer, count, pp, vp, recomputed)
                yield Candidate(least_s, position, values, context, layer, pp, vp)


def _layer_choices(
    job: Job, pins: Mapping[str, Any], pipelines: list[int]
) -> Iterator[tuple[dict[str, int], dict[int, int]]]:
    """Sizes inside a layer, and the number of micro-batches for each PP size that goes with them."""
    model, gpus, batch = job.model, job.gpus, job.global_batch_size
    for tp, cp, size in product(
        _divisors(pins, "tp", model.kv_heads, LARGEST_GROUP),
        _divisors(pins, "cp", max(1, job.seq_length // 2), LARGEST_GROUP),
        _divisors(pins, "micro_batch_size", batch, LARGEST_MICRO_BATCH),
    ):
        samples = {pp: size * gpus // (tp * cp * pp) for pp in pipelines if gpus % (tp * cp * pp) == 0}
        counts = {pp: batch // at_once for pp, at_once in samples.items() if batch % at_once == 0}
        if not counts:
            continue
        expert_tps = _divisors(pins, "etp", tp, tp) if model.experts else [pins.get("etp", tp)]
        for ep, etp in product(_divisors(pins, "ep", model.experts or 1, LARGEST_GROUP), expert_tps):
            if fitting := {pp: count for pp, count in counts.items() if gpus % (etp * ep * pp) == 0}:
                yield {"tp": tp, "cp": cp, "micro_batch_size": size, "ep": ep, "etp": etp}, fitting


def _divisors(pins: Mapping[str, Any], name: str, number: int, largest: int) -> list[int]:
    if name in pins:
        return [pins[name]]
    return [size for size in range(1, min(number, largest) + 1) if number % size == 0]


def _pipelines(job: Job, pins: Mapping[str, Any]) -> dict[int, list[int]]:
    """The VP sizes that may go with each PP size."""
    layers, uneven = job.model.layers, _uneven_stages(job)
    slots = range(layers, layers + (3 if _ends_may_count(job, pins) else 1))
    pipelines = {}
    for pp in _divisors(pins, "pp", job.gpus, slots[-1]):
        sizes = [pins["vp"]] if "vp" in pins else range(1, slots[-1] // pp + 1) if pp > 1 else [1]
        if possible := [vp for vp in sizes if uneven or any(count % (pp * vp) == 0 for count in slots)]:
            pipelines[pp] = possible
    return pipelines


def _ends_may_count(job: Job, pins: Mapping[str, Any]) -> bool:
    return bool(job.model.ends_count_as_layers or pins.get("embedding_as_layer") or pins.get("loss_as_layer"))


def _uneven_stages(job: Job) -> bool:
    knobs = job.knobs
    ends = knobs.num_layers_in_first_pipeline_stage or knobs.num_layers_in_last_pipeline_stage
    return bool(ends) or knobs.pipeline_model_parallel_layout is not None
