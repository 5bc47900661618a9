"""What is left to gain at given parallel sizes: a balanced split, and an optimizer instance in each NVLink rack."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.estimate.flops import output_in_layers
from nemo_overlap.plan.parsing.pipeline_split import split_text
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import MEMORY_SAVERS, Layout, layout_pins, make_layout
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.rules.layout_validity import is_valid
from nemo_overlap.plan.search.balance import balanced_splits, even_pace, may_balance
from nemo_overlap.plan.search.ranking import search

LEVERS: tuple[Setting[Any], ...] = (Layout.pipeline_split, Layout.optimizer_instances)
_FOLLOWING: tuple[Setting[Any], ...] = (Layout.vp, Layout.embedding_as_layer, Layout.loss_as_layer)


def with_levers(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Layout | None:
    """Returns the fastest layout that has the same sizes and pulls a lever which this one does not."""
    if layout.pp == 1 and not hardware.gpu.rack_scale:
        return None
    saves_memory = any(saver.of(layout) != saver.default for saver in MEMORY_SAVERS)
    free = (*LEVERS, *_FOLLOWING, *(() if saves_memory else MEMORY_SAVERS))
    same = Pins.from_record(layout, SET_BY_USER).only(settings_of(Layout)).without(free).without_none()
    others = search(job, hardware, request.with_fallbacks(same))
    return next((other for other in others if any(lever.of(other) != lever.of(layout) for lever in LEVERS)), None)


def balanced_for_the_cpu(job: Job, hardware: Hardware, request: Request) -> Layout | None:
    """Balances a rehearsal by its layers' arithmetic, since no rates describe a CPU."""
    options = [each for each in _balanced_layouts(job, request.layout) if is_valid(job, each)]
    runnable = [each for each in options if not expected_overlaps(job, hardware, request, each).conflicts]
    return next(reversed(runnable or options), None)


def _balanced_layouts(job: Job, pins: Pins) -> Iterator[Layout]:
    """Yields them from the slowest."""
    plain, layers = make_layout(job, pins), job.model.layers
    pp, count, output = plain.pp, plain.micro_batches(job), output_in_layers(job.model, job.seq_length)
    if pp == 1 or not may_balance(pins):
        return
    vps = [plain.vp] if Layout.vp in pins else range(1, layers // pp + 2)
    for split in balanced_splits(layers, pp, vps, output, count, even_pace(layers, pp, vps, output, False)):
        yield make_layout(job, pins | layout_pins(pipeline_split=split_text(split.layers, job.model.prediction_layers)))
