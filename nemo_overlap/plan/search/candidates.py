"""The sizes worth estimating in a search, each with a lower bound on its step time, so that most need no more."""

from collections.abc import Callable, Iterator
from itertools import product
from math import ceil, inf
from typing import NamedTuple

from nemo_overlap.plan.estimate.activations import chunks_in_flight
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.memory import holds_one_layer, room_for_layers
from nemo_overlap.plan.estimate.step_time import least_step_s
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import UNEVEN_STAGES, Layout, layout_pins, make_layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.expected_overlaps import expects_tensor_overlap, may_defer

ContextFor = Callable[[Layout], ContextParallelPlan | None]  # None rules the layout out
LARGEST_GROUP = 64  # of TP, CP or EP, unless pinned
LARGEST_MICRO_BATCH = 8


class Candidate(NamedTuple):
    least_s: float
    position: int  # settles ties, in favour of the smaller sizes
    sizes: Pins  # the settings of Layout that `layer` depends on
    context: ContextParallelPlan
    layer: LayerTime
    pp: int
    vp: int


def candidates(job: Job, hardware: Hardware, request: Request, context_for: ContextFor) -> Iterator[Candidate]:
    """Yields combinations whose sizes divide what they must. A few may still be invalid, and many do not fit."""
    gpu, pins = hardware.gpu, request.layout
    pipelines, position = _pipelines(job, pins), 0
    uneven, defers = _uneven_stages(pins), may_defer(job, request)
    taken_by_embedding = 1 if _ends_may_count(job, pins) else 0
    for sizes, micro_batches in _layer_choices(job, pins, list(pipelines)):
        layout = make_layout(job, sizes | pins)
        if not holds_one_layer(job, gpu, layout) or (context := context_for(layout)) is None:
            continue
        layer = layer_time(job, gpu, layout, expects_tensor_overlap(job, hardware, request, layout), FITTED, context)
        for pp, count in micro_batches.items():
            # The first stage's layers, rounded down: the embedding may take a layer's place.
            layers = job.model.layers // pp - taken_by_embedding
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
                least_s = least_step_s(job, layer, count, pp, vp, recomputed, defers)
                yield Candidate(least_s, position, sizes, context, layer, pp, vp)


def _layer_choices(job: Job, pins: Pins, pipelines: list[int]) -> Iterator[tuple[Pins, dict[int, int]]]:
    """Yields sizes inside a layer, and the number of micro-batches for each PP size that goes with them."""
    model, gpus, batch = job.model, job.gpus, job.global_batch_size
    for tp, cp, size in product(
        _divisors(pins, Layout.tp, model.kv_heads, LARGEST_GROUP),
        _divisors(pins, Layout.cp, max(1, job.seq_length // 2), LARGEST_GROUP),
        _divisors(pins, Layout.micro_batch_size, batch, LARGEST_MICRO_BATCH),
    ):
        samples = {pp: size * gpus // (tp * cp * pp) for pp in pipelines if gpus % (tp * cp * pp) == 0}
        counts = {pp: batch // at_once for pp, at_once in samples.items() if batch % at_once == 0}
        if not counts:
            continue
        expert_tps = _divisors(pins, Layout.etp, tp, tp) if model.experts else [pins.get(Layout.etp) or tp]
        for ep, etp in product(_divisors(pins, Layout.ep, model.experts or 1, LARGEST_GROUP), expert_tps):
            if fitting := {pp: count for pp, count in counts.items() if gpus % (etp * ep * pp) == 0}:
                yield layout_pins(tp=tp, cp=cp, micro_batch_size=size, ep=ep, etp=etp), fitting


def _divisors(pins: Pins, size: Setting[int], number: int, largest: int) -> list[int]:
    if size in pins:
        return [pins[size]]
    return [divisor for divisor in range(1, min(number, largest) + 1) if number % divisor == 0]


def _pipelines(job: Job, pins: Pins) -> dict[int, list[int]]:
    """Returns the VP sizes that may go with each PP size."""
    layers, uneven = job.model.layers, _uneven_stages(pins)
    slots = range(layers, layers + (3 if _ends_may_count(job, pins) else 1))
    pipelines = {}
    for pp in _divisors(pins, Layout.pp, job.gpus, slots[-1]):
        most = slots[-1] // pp if pp > 1 else 1
        sizes = [pins[Layout.vp]] if Layout.vp in pins else range(1, most + 1)
        if possible := [vp for vp in sizes if uneven or any(count % (pp * vp) == 0 for count in slots)]:
            pipelines[pp] = possible
    return pipelines


def _ends_may_count(job: Job, pins: Pins) -> bool:
    return job.model.ends_count_as_layers or pins[Layout.embedding_as_layer] or pins[Layout.loss_as_layer]


def _uneven_stages(pins: Pins) -> bool:
    return bool(pins.only(UNEVEN_STAGES).without_none())
