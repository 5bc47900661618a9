"""Chooses the layout: what is pinned, then the GPU's variant, then a search."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.margin import LEAST_GAIN, spare_gib, with_shrinking_margins
from nemo_overlap.plan.estimate.memory import estimate_memory, keeps_margin
from nemo_overlap.plan.estimate.step_time import estimate_step, has_step_estimate
from nemo_overlap.plan.parsing.pipeline_split import EVEN
from nemo_overlap.plan.parsing.recompute_modules import NO_MODULES
from nemo_overlap.plan.records.estimate import Memory
from nemo_overlap.plan.records.hardware import Gpu, Hardware, Precision, relatives
from nemo_overlap.plan.records.job import Job, Variant
from nemo_overlap.plan.records.layout import Layout, make_layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins, Why
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.rules.layout_validity import is_valid, layout_errors
from nemo_overlap.plan.rules.nemo_quirks import why_not_fsdp
from nemo_overlap.plan.rules.variables import expands_segments
from nemo_overlap.plan.search.levers import LEVERS, balanced_for_the_cpu, with_levers
from nemo_overlap.plan.search.ranking import fit_to_memory, has_layout, search, step_s
from nemo_overlap.plan.search.thrift import leanest_of_the_fastest, without_poor_trades

FOR_THE_REHEARSAL = Why("It is the default for a rehearsal.", "default")
_PARALLELISM: tuple[Setting[Any], ...] = (
    Layout.tp,
    Layout.pp,
    Layout.vp,
    Layout.cp,
    Layout.ep,
    Layout.etp,
    Layout.fsdp,
)
_EXTRAS: tuple[Setting[Any], ...] = (Layout.cuda_graphs, Layout.recompute_layers, Layout.offload_layers)
_STAND_IN_PRECISION: dict[Precision, Precision] = {
    "fp16": "bf16",
    **dict.fromkeys(("fp8_current", "fp8_block", "mxfp8", "nvfp4"), "fp8"),
}
# Far from how it was measured, a variant gives way only to a gain well outside the time model's error.
_CLEAR_GAIN = 1.10
_FARTHEST_SCALE = 32  # times the measured GPUs, beyond which the latency of a ring over all replicas tells
_TO_FIT = "By our estimate, the layout needs this much to fit in memory."


@dataclass(frozen=True)
class Choice:
    layout: Layout
    why: Why
    exceptions: dict[Setting[Any], str] = field(default_factory=dict)  # reasons for values that depart from `why`
    found: bool = True  # False: nothing works, and the layout only shows why


class _Adapted(NamedTuple):
    variant: Variant
    choice: Choice


def choose_layout(job: Job, hardware: Hardware, decisions: Decisions) -> Choice:
    request = decisions.request
    if (job.variants or job.searches) and not all(setting in request.layout for setting in settings_of(Layout)):
        if why_not := why_not_fsdp(job):
            request = request.with_fallbacks(Pins().pin(Layout.fsdp, False, Why(why_not, "derived")))
        choice = _choose(job, hardware, request)
        choice = _own_if_faster(job, hardware, request, choice) or choice
    elif job.rehearsal and (balanced := balanced_for_the_cpu(job, hardware, request)):
        reason = "The stages are balanced by their FLOPs, including those of the output layer."
        choice = Choice(balanced, _why_fixed(job), dict.fromkeys((Layout.vp, Layout.pipeline_split), reason))
    else:
        choice = Choice(make_layout(job, request.layout), _why_fixed(job))
    if request.layout[Layout.pipeline_split] != EVEN:
        choice = replace(
            choice,
            exceptions=choice.exceptions | {Layout.vp: "It is the number of chunks in pipeline_split, divided by PP."},
        )

    for setting in settings_of(Layout):
        if setting.of(choice.layout) is None:  # the plan does not show it
            continue
        if setting in request.layout:
            decisions.explain(setting, *request.layout.why(setting))
        elif setting in choice.exceptions:
            decisions.explain(setting, choice.exceptions[setting], "derived")
        else:
            decisions.explain(setting, *choice.why)
    if choice.layout.sequence_parallel and choice.layout.tp == 1:
        decisions.fall_back("sequence-parallel-needs-tp", "sequence_parallel=True is turned off: TP is 1.")
        decisions.explain(Layout.sequence_parallel, "It needs TP above 1.", "derived")
        choice = replace(choice, layout=replace(choice.layout, sequence_parallel=False))
    return choice


def _why_fixed(job: Job) -> Why:
    if job.full_size:
        return Why("On the emulated GPU a job is split only as its keys say.", "default")
    return FOR_THE_REHEARSAL if job.rehearsal else AS_IN_THE_RECIPE


def _choose(job: Job, hardware: Hardware, request: Request) -> Choice:
    nearest = list(_nearest_variants(job, hardware.gpu))
    for lenient in with_shrinking_margins(job, hardware.gpu):
        adapted = next(filter(None, (_adapt(lenient, hardware, request, variant) for variant in nearest)), None)
        if adapted and _needs_no_comparison(job, hardware, request, adapted):
            return _as_published(job, hardware, request, adapted.choice)
        if lenient is not job and not (adapted or has_layout(lenient, hardware, request)):
            continue
        layouts = search(lenient, hardware, request)
        best = next(layouts, None)
        if adapted and not (best and _clearly_better(job, hardware, request, best, than=adapted.choice.layout)):
            return _as_published(job, hardware, request, adapted.choice)
        if best:
            return _as_searched(job, hardware, request, best, layouts)
    return _last_resort(replace(job, spare_memory_gib=0), hardware, request, next(iter(nearest or job.variants), None))


def _own_if_faster(job: Job, hardware: Hardware, request: Request, searched: Choice) -> Choice | None:
    """Keeps the layout that a recipe came with, where the search's is slower only for leaving more memory unused."""
    if job.own_layout is None:
        return None
    own = make_layout(job, Pins.named(job.own_layout) | request.layout)
    if own == searched.layout or not is_valid(job, own) or expected_overlaps(job, hardware, request, own).conflicts:
        return None
    memory, gpu = _memory(job, hardware, request, own), hardware.gpu
    if memory.total_gib > gpu.memory_gib or (job.spare_memory_gib is not None and not keeps_margin(job, gpu, memory)):
        return None
    if searched.found and _step_s(job, hardware, request, searched.layout) <= _step_s(job, hardware, request, own):
        return None
    return Choice(
        own, Why("It is the recipe's own layout, and the search finds none that is predicted to be faster.", "default")
    )


def _step_s(job: Job, hardware: Hardware, request: Request, layout: Layout) -> float:
    overlaps = expected_overlaps(job, hardware, request, layout, fitted=True).overlaps
    return step_s(job, with_rates(hardware.gpu), layout, overlaps)


def _as_published(job: Job, hardware: Hardware, request: Request, choice: Choice) -> Choice:
    layout, reasons = without_poor_trades(job, hardware, request, choice.layout)
    exceptions = choice.exceptions | reasons
    faster = with_levers(job, hardware, request, layout) if has_step_estimate(job, hardware.gpu) else None
    if faster and _clearly_better(job, hardware, request, faster, than=layout):
        gain = _step_s(job, hardware, request, layout) / _step_s(job, hardware, request, faster) - 1
        pulled = " and ".join(lever.name for lever in LEVERS if lever.of(faster) != lever.of(layout))
        changed = (setting for setting in settings_of(Layout) if setting.of(faster) != setting.of(layout))
        exceptions |= dict.fromkeys(changed, f"With {pulled}, NVIDIA's sizes are predicted to be {gain:.0%} faster.")
        layout = faster
    return replace(choice, layout=layout, exceptions=exceptions)


def _as_searched(job: Job, hardware: Hardware, request: Request, fastest: Layout, others: Iterator[Layout]) -> Choice:
    layout = leanest_of_the_fastest(job, hardware, request, fastest, others)
    merit = "is predicted fastest"
    if layout != fastest:
        merit = f"needs the least memory within {LEAST_GAIN:.0%} of the fastest"
    return Choice(layout, Why(f"No published layout applies; of those that fit, this {merit}.", "estimated"))


def _last_resort(job: Job, hardware: Hardware, request: Request, variant: Variant | None) -> Choice:
    # The fewer errors a layout has, the likelier it is that they come from the pins.
    sizes = variant.layout.only(_PARALLELISM) if variant else Pins()
    with_sizes = make_layout(job, sizes.without(_left_to_the_split(request)) | request.layout)
    layout = min(with_sizes, make_layout(job, request.layout), key=lambda each: len([*layout_errors(job, each)]))
    if is_valid(job, layout):
        layout = fit_to_memory(job, hardware, request, layout)
    found = is_valid(job, layout) and _memory(job, hardware, request, layout).total_gib <= hardware.gpu.memory_gib
    nearest_to = _name(variant) if variant else "what you set"
    why = Why(f"Nothing fits with room to spare; this is nearest to {nearest_to}.", "derived")
    return Choice(layout, why, found=found)


def _needs_no_comparison(job: Job, hardware: Hardware, request: Request, adapted: _Adapted) -> bool:
    """Tells whether the variant runs much as it was measured, or no estimate could show a better layout.

    Some more replicas with as much work each change little, except under FSDP, whose traffic then leaves NVLink.
    """
    variant, choice = adapted
    if expected_overlaps(job, hardware, request, choice.layout).conflicts:
        return False
    if not has_step_estimate(job, hardware.gpu):
        return True
    if _TO_FIT in choice.exceptions.values():
        return False
    as_much_work = job.global_batch_size * variant.gpus >= variant.global_batch_size * job.gpus
    scales = job.gpus <= _FARTHEST_SCALE * variant.gpus and not variant.layout[Layout.fsdp]
    return job.gpus == variant.gpus or (as_much_work and scales)


def _clearly_better(job: Job, hardware: Hardware, request: Request, searched: Layout, than: Layout) -> bool:
    def rank(layout: Layout, handicap: float) -> tuple[bool, float]:
        overlaps, conflicts = expected_overlaps(job, hardware, request, layout, fitted=True)
        step = estimate_step(job, hardware.gpu, layout, overlaps)
        return conflicts, handicap * step.step_s if step else math.inf

    return rank(searched, _CLEAR_GAIN) <= rank(than, 1)


def _nearest_variants(job: Job, gpu: Gpu) -> Iterator[Variant]:
    """Yields, for each GPU and precision that can stand in for the job's, the variant of the nearest size."""
    for key in relatives(gpu):
        for precision in (job.precision, _STAND_IN_PRECISION.get(job.precision)):
            if matching := [v for v in job.variants if (v.gpu, v.precision) == (key, precision)]:
                yield min(matching, key=lambda variant: abs(math.log(variant.gpus / job.gpus)))


def _adapt(job: Job, hardware: Hardware, request: Request, variant: Variant) -> _Adapted | None:
    """Lays the pins over the variant, and makes it fit. Returns None if it no longer applies."""
    gpu, pins = hardware.gpu, request.layout
    as_measured, following = make_layout(job, variant.layout), _left_to_the_split(request)
    if (
        job.seq_length != job.published_seq_length
        or any(pins[size] != size.of(as_measured) for size in _PARALLELISM if size in pins and size not in following)
        or (as_measured.tp > gpu.nvlink_reach(job.gpus_per_node) and Layout.tp not in pins)
    ):
        return None

    exceptions = _extras_to_drop(job, request, variant)
    layout = make_layout(job, variant.layout.without([*exceptions, *following]) | pins)
    if not is_valid(job, layout):
        return None

    if not _proven_to_fit(job, hardware, request, variant, layout):
        roomier = _with_room_to_spare(job, hardware, request, layout)
        if roomier is None:
            return None
        changed = [setting for setting in settings_of(Layout) if setting.of(roomier) != setting.of(layout)]
        if changed and variant.gpu != gpu.key:
            return None  # on a smaller GPU, another layout is likelier to be fast than this one with recompute
        exceptions |= dict.fromkeys(changed, _TO_FIT)
        layout = roomier

    exact = (gpu.key, job.precision, job.gpus, job.global_batch_size)
    if exact == (variant.gpu, variant.precision, variant.gpus, variant.global_batch_size):
        why = Why(f"As in {_name(variant)} ({variant.source}).", "published")
    else:
        why = Why(f"Adapted from {_name(variant)}, the nearest one.", "derived")
    return _Adapted(variant, Choice(layout, why, exceptions))


def _left_to_the_split(request: Request) -> list[Setting[Any]]:
    return [] if request.layout[Layout.pipeline_split] == EVEN else [Layout.vp]


def _extras_to_drop(job: Job, request: Request, variant: Variant) -> dict[Setting[Any], str]:
    """Returns the settings of the variant that clash with the request, each with the reason."""
    dropped: dict[Setting[Any], str] = {}
    if expands_segments(request.env):
        reason = "NVIDIA's run has it, but your PYTORCH_CUDA_ALLOC_CONF has expandable segments."
        dropped |= {
            extra: reason for extra in (Layout.cuda_graphs, Layout.buffer_registration) if variant.layout[extra]
        }
    if request.pins[OverlapSettings.ep_overlap] and variant.layout[Layout.cuda_graphs] and job.model.experts:
        dropped[Layout.cuda_graphs] = "NVIDIA's run has them, but the schedule of ep_overlap would bypass them."
    if Layout.optimizer_instances in variant.layout and job.gpus != variant.gpus:
        dropped[Layout.optimizer_instances] = "NVIDIA's run has one in each rack, and this job has other racks."
    if request.layout[Layout.recompute_modules] != NO_MODULES:
        reason = "NVIDIA's run has it, but you asked for selective recompute."
        dropped |= {extra: reason for extra in _EXTRAS if variant.layout[extra]}
    remaining = variant.layout.without([*dropped, *_left_to_the_split(request)])
    if clash := next(layout_errors(job, make_layout(job, remaining | request.layout)), None):
        reason = f"NVIDIA's run has it, but here it is off. {clash.message}"
        dropped |= {extra: reason for extra in _EXTRAS if extra in remaining}
    return dropped


def _proven_to_fit(job: Job, hardware: Hardware, request: Request, variant: Variant, layout: Layout) -> bool:
    """Tells whether NVIDIA's run shows that the layout fits, which counts for more than our head room.

    A benchmark of a few minutes does not show that it leaves a margin.
    """
    as_measured = make_layout(job, variant.layout)
    same_run = (
        (variant.gpu, variant.precision) == (hardware.gpu.key, job.precision)
        and job.gpus >= variant.gpus
        and replace(layout, cuda_graphs=False) == replace(as_measured, cuda_graphs=False)
    )
    # NVIDIA's runs gather MXFP8 weights in 8 bits, drop tokens, and use synthetic data and 16-bit gradients.
    dropless = job.model.experts and not job.config.moe_pad_expert_input_to_capacity
    if not same_run or job.precision == "mxfp8" or dropless or spare_gib(job, hardware.gpu):
        return False
    benchmark = replace(job, synthetic_data=True, grad_reduce_in_fp32=False)
    measured_gib = _memory(benchmark, hardware, request, layout).total_gib
    return _memory(job, hardware, request, layout).total_gib <= min(measured_gib, hardware.gpu.memory_gib)


def _with_room_to_spare(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Layout | None:
    def has_room(candidate: Layout) -> bool:
        return keeps_margin(job, hardware.gpu, _memory(job, hardware, request, candidate))

    if Layout.cuda_graphs not in request.layout and not has_room(layout):
        layout = replace(layout, cuda_graphs=False)  # they exclude recompute and offload
    roomier = fit_to_memory(job, hardware, request, layout)
    return roomier if has_room(roomier) else None


def _memory(job: Job, hardware: Hardware, request: Request, layout: Layout) -> Memory:
    return estimate_memory(job, hardware.gpu, layout, expected_overlaps(job, hardware, request, layout).overlaps)


def _name(variant: Variant) -> str:
    return f"NVIDIA's {variant.precision} run on {variant.gpus} {variant.gpu} with batch {variant.global_batch_size}"
