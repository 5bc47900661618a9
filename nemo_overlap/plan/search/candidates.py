"""The sizes worth estimating in a search, each with a lower bound on its step time, so that most need no more."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, product
from typing import NamedTuple

from nemo_overlap.plan.estimate.layer_time import LayerTime
from nemo_overlap.plan.estimate.memory import holds_one_layer
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.parsing.pipeline_split import EVEN, layers_of_chunks, split_text
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, layout_pins, make_layout, states_stages
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.expected_overlaps import expects_tensor_overlap, may_defer
from nemo_overlap.plan.search.balance import balanced_splits, even_pace, may_balance
from nemo_overlap.plan.search.bounds import Bounds, output_weight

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
    vp: int | None  # None: it is chosen together with a balanced split


def candidates(job: Job, hardware: Hardware, request: Request, context_for: ContextFor) -> Iterator[Candidate]:
    """Yields combinations whose sizes divide what they must. A few may still be invalid, and many do not fit."""
    gpu, pins = hardware.gpu, request.layout
    pipelines, positions, defers = _pipelines(job, pins), count(1), may_defer(job, request)
    for sizes, micro_batches in _layer_choices(job, pins, list(pipelines)):
        layout = make_layout(job, sizes | pins)
        if not holds_one_layer(job, gpu, layout) or (context := context_for(layout)) is None:
            continue
        overlaps = Overlaps(tp=expects_tensor_overlap(job, hardware, request, layout), context=context)
        bounds = Bounds(job, gpu, layout, overlaps, defers, states_stages(pins), _ends_may_count(job, pins))
        for pp, batches in micro_batches.items():
            for vp, least_s in bounds.of_even_splits(pp, pipelines[pp], batches):
                yield Candidate(least_s, next(positions), sizes, context, bounds.layer, pp, vp)
            if 1 < pp <= job.model.layers and may_balance(pins):
                for least_s in bounds.of_a_balanced_split(pp, pipelines[pp], batches):
                    yield Candidate(least_s, next(positions), sizes, context, bounds.layer, pp, None)


def pipeline_choices(job: Job, pins: Pins, candidate: Candidate) -> Iterator[Pins]:
    """Yields the candidate's pipeline, or for a balanced one, each VP with its split."""
    pp, model = candidate.pp, job.model
    if candidate.vp:
        yield layout_pins(pp=pp, vp=candidate.vp)
        return
    batches = make_layout(job, candidate.sizes | layout_pins(pp=pp)).micro_batches(job)
    most = model.layers // pp + 1 if batches >= pp and batches % pp == 0 else 1
    vps = [pins[Layout.vp]] if Layout.vp in pins else range(1, most + 1)
    output = output_weight(job, candidate.layer)
    to_beat = even_pace(model.layers, pp, vps, output, _ends_may_count(job, pins))
    for split in balanced_splits(model.layers, pp, vps, output, batches, to_beat):
        text = split_text(split.layers, model.prediction_layers)
        yield layout_pins(pp=pp, vp=len(split.layers) // pp, pipeline_split=text)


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
            if fitting := {pp: batches for pp, batches in counts.items() if gpus % (etp * ep * pp) == 0}:
                yield layout_pins(tp=tp, cp=cp, micro_batch_size=size, ep=ep, etp=etp), fitting


def _divisors(pins: Pins, size: Setting[int], number: int, largest: int) -> list[int]:
    if size in pins:
        return [pins[size]]
    return [divisor for divisor in range(1, min(number, largest) + 1) if number % divisor == 0]


def _pipelines(job: Job, pins: Pins) -> dict[int, list[int]]:
    """Returns the VP sizes that may go with each PP size. One that has none needs a balanced split."""
    layers, uneven = job.model.layers, states_stages(pins)
    slots = range(layers, layers + (3 if _ends_may_count(job, pins) else 1))
    pipelines = {}
    for pp in _divisors(pins, Layout.pp, job.gpus, slots[-1]):
        sizes: Iterable[int] = range(1, (slots[-1] // pp if pp > 1 else 1) + 1)
        if Layout.vp in pins:
            sizes = [pins[Layout.vp]]
        elif pins[Layout.pipeline_split] != EVEN:
            sizes = [max(1, len(layers_of_chunks(pins[Layout.pipeline_split])) // pp)]
        possible = [vp for vp in sizes if uneven or any(each % (pp * vp) == 0 for each in slots)]
        if possible or may_balance(pins):
            pipelines[pp] = possible
    return pipelines


def _ends_may_count(job: Job, pins: Pins) -> bool:
    return job.model.ends_count_as_layers or pins[Layout.embedding_as_layer] or pins[Layout.loss_as_layer]
