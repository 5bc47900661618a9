"""Gives back the memory that a layout would spend on a small gain, in a job that keeps a margin."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.margin import LEAST_GAIN, NEGLIGIBLE_GIB, Cost, is_poor_trade, is_small_gain, is_thrifty
from nemo_overlap.plan.estimate.memory import estimate_memory
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.rules.layout_validity import is_valid
from nemo_overlap.plan.search.ranking import step_s


def leanest_of_the_fastest(
    job: Job, hardware: Hardware, request: Request, fastest: Layout, others: Iterator[Layout]
) -> Layout:
    """Chooses by memory among the layouts that are nearly as fast as the first. `others` come fastest first."""
    if not is_thrifty(job, hardware.gpu):
        return fastest

    def conflicts(layout: Layout) -> bool:
        return expected_overlaps(job, hardware, request, layout).conflicts

    costs = {fastest: _cost(job, hardware, request, fastest)}
    priced = ((layout, _cost(job, hardware, request, layout)) for layout in others)
    close = takewhile(lambda pair: is_small_gain(costs[fastest].seconds, pair[1].seconds), priced)
    costs |= {layout: cost for layout, cost in close if not conflicts(layout)}
    least_gib = min(cost.gib for cost in costs.values())
    return next(layout for layout, cost in costs.items() if cost.gib <= least_gib + NEGLIGIBLE_GIB)


def without_poor_trades(
    job: Job, hardware: Hardware, request: Request, layout: Layout
) -> tuple[Layout, dict[Setting[Any], str]]:
    """Takes from a published layout what costs memory and gains little. Returns it, and a reason for each change."""
    reasons: dict[Setting[Any], str] = {}
    if not is_thrifty(job, hardware.gpu):
        return layout, reasons
    published, too_little = _cost(job, hardware, request, layout), f"a predicted gain under {LEAST_GAIN:.0%}"

    if layout.cuda_graphs and Layout.cuda_graphs not in request.layout:  # their pools take memory that we cannot count
        eager = replace(layout, cuda_graphs=False)
        if is_small_gain(published.seconds, _cost(job, hardware, request, eager).seconds):
            layout = eager
            reasons[Layout.cuda_graphs] = f"NVIDIA's run has them, but they would take memory for {too_little}."

    smaller_sizes = range(1, layout.micro_batch_size) if Layout.micro_batch_size not in request.layout else ()
    for smaller in (replace(layout, micro_batch_size=size) for size in smaller_sizes):
        if is_valid(job, smaller) and is_poor_trade(published, _cost(job, hardware, request, smaller)):
            reason = f"NVIDIA's run has {layout.micro_batch_size}, which would take memory for {too_little}."
            return smaller, reasons | {Layout.micro_batch_size: reason}
    return layout, reasons


def _cost(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Cost:
    overlaps = expected_overlaps(job, hardware, request, layout, fitted=True).overlaps
    memory = estimate_memory(job, hardware.gpu, layout, overlaps)
    return Cost(step_s(job, with_rates(hardware.gpu), layout, overlaps), memory.total_gib)
