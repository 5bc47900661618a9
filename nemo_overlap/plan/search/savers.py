"""The ways to make a layout fit in memory: selective recompute, full recompute and offload."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nemo_overlap.plan.estimate.memory import estimate_memory, host_holds_offload, keeps_margin
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.parsing.recompute_modules import NO_MODULES, recompute_modules
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import MEMORY_SAVERS, Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.rules.layout_validity import is_valid
from nemo_overlap.plan.rules.recompute import useful_modules

# From the cheapest. Each step of a ladder adds to the one before, and "moe" covers the experts' other modules.
_LADDER = (
    ("core_attn",),
    ("core_attn", "layernorm"),
    ("core_attn", "layernorm", "moe_act"),
    ("core_attn", "layernorm", "moe_act", "mla_up_proj"),
    ("core_attn", "layernorm", "moe_act", "mla_up_proj", "mlp", "shared_experts"),
    ("core_attn", "layernorm", "mla_up_proj", "mlp", "moe"),
)


def selective_choices(job: Job, layout: Layout) -> list[str]:
    """Lists the values of `recompute_modules` that can save this job memory, the cheapest first."""
    useful = useful_modules(job, layout)
    choices = (recompute_modules([module for module in step if module in useful]) for step in _LADDER)
    return [choice for choice in dict.fromkeys(choices) if choice != NO_MODULES]


def ways_to_fit(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, pins: Pins) -> Iterator[Layout]:
    """Yields the layout if it fits, and otherwise the least of each kind of saving that makes it fit."""

    def fitting(candidate: Layout) -> bool:
        return keeps_margin(job, gpu, estimate_memory(job, gpu, candidate, overlaps))

    def allowed(candidate: Layout) -> bool:
        keeps_pins = all(saver.of(candidate) == saver.of(layout) for saver in MEMORY_SAVERS if saver in pins)
        return keeps_pins and is_valid(job, candidate)

    def only(**savers: Any) -> Layout:
        return replace(layout, **{saver.attribute: saver.default for saver in MEMORY_SAVERS} | savers)

    def recomputing(layers: int) -> Layout:
        return only(recompute="full", recompute_layers=layers)

    def offloading(layers: int) -> Layout:
        return only(offload_layers=layers)

    if fitting(layout):
        yield layout
        return
    selective = [only(recompute="selective", recompute_modules=modules) for modules in selective_choices(job, layout)]
    if selective and fitting(selective[-1]):
        cheapest = next((each for each in selective if fitting(each) and allowed(each)), None)
        yield from [cheapest] if cheapest else []
    most_offloaded = job.model.layers - 1 if layout.pp == 1 else 0
    for saving, most in ((recomputing, layout.layers_per_chunk(job)), (offloading, most_offloaded)):
        if most and fitting(saving(most)):
            too_few = bisect_left(range(1, most), True, key=lambda layers: fitting(saving(layers)))
            fewest = saving(too_few + 1)
            if allowed(fewest) and host_holds_offload(job, fewest):
                yield fewest
