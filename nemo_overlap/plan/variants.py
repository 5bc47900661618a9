"""Chooses the layout: what the user pinned, then the GPU's variant, then a search."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from nemo_overlap.plan.capacity import fits_comfortably, may_fit, usual_memory
from nemo_overlap.plan.environment import expands_segments
from nemo_overlap.plan.estimate.overlaps import usual_overlaps
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.hardware import Gpu, relatives
from nemo_overlap.plan.job import Job, Variant
from nemo_overlap.plan.job_rules import why_not_fsdp
from nemo_overlap.plan.layout import Layout, make_layout
from nemo_overlap.plan.layout_rules import is_valid, layout_errors
from nemo_overlap.plan.ledger import YOURS, Ledger
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.search import fit_to_memory, search

_PARALLELISM = ("tp", "pp", "vp", "cp", "ep", "etp", "fsdp")
_EXTRAS = ("cuda_graphs", "recompute_layers", "offload_layers")
_STAND_IN_PRECISION = {"fp16": "bf16", "mxfp8": "fp8"}
# Far from how it was measured, a variant gives way only to a gain well outside the time model's error.
_CLEAR_GAIN = 1.10
_TO_FIT = "The least that makes the layout fit in memory, by our estimate."


class Choice(NamedTuple):
    layout: Layout
    origin: str
    reason: str
    exceptions: dict[str, str]  # reasons for single values that do not come from the origin
    found: bool = True  # False: nothing works, and the layout only shows why


def choose_layout(job: Job, gpu: Gpu, ledger: Ledger) -> Choice:
    pins = ledger.request.layout
    if job.variants:
        why_not = None if "fsdp" in pins else why_not_fsdp(job)
        choice = _choose(job, gpu, replace(ledger.request, layout={"fsdp": False} | pins if why_not else pins))
        if why_not:
            choice.exceptions["fsdp"] = why_not
    else:
        reason = "The rehearsal's small twin has it." if job.rehearsal else "The recipe has it."
        choice = Choice(make_layout(job, pins), "default", reason, {})
        pins = {}
    for name in asdict(choice.layout):
        if name in pins:
            ledger.explain(name, YOURS)
        elif name in choice.exceptions:
            ledger.explain(name, choice.exceptions[name], "derived")
        else:
            ledger.explain(name, choice.reason, choice.origin)
    if choice.layout.sequence_parallel and choice.layout.tp == 1:
        ledger.fall_back("sequence-parallel-needs-tp", "sequence_parallel=True is turned off: TP is 1.")
        ledger.explain("sequence_parallel", "It needs TP above 1.", "derived")
        choice = choice._replace(layout=replace(choice.layout, sequence_parallel=False))
    return choice


def _choose(job: Job, gpu: Gpu, request: Request) -> Choice:
    pins, expandable = request.layout, expands_segments(request.env)
    nearest = list(_nearest_variants(job, gpu))
    adapted = next(filter(None, (_adapt(job, gpu, variant, pins, expandable) for variant in nearest)), None)
    if adapted and (_runs_as_measured(job, adapted[0], adapted[1]) or gpu.bf16_tflops is None):
        return adapted[1]
    best = next(iter(search(job, gpu, pins, top=1, context_keys=request.context)), None)
    if adapted and (best is None or _step_s(job, gpu, adapted[1].layout) < _CLEAR_GAIN * _step_s(job, gpu, best)):
        return adapted[1]
    if best:
        return Choice(
            best, "estimated", "No published layout applies; of those that fit, this is predicted fastest.", {}
        )
    base = (nearest or job.variants)[0]
    sizes = {name: value for name, value in base.layout.items() if name in _PARALLELISM}
    # The fewer errors a layout has, the likelier it is that they come from the pins.
    layout = min(
        make_layout(job, sizes | pins), make_layout(job, pins), key=lambda each: len([*layout_errors(job, each)])
    )
    if is_valid(job, layout):
        layout = fit_to_memory(job, gpu, layout, pins)
    found = is_valid(job, layout) and may_fit(job, gpu, layout)
    return Choice(layout, "derived", f"Nothing fits with room to spare; this is nearest to {_name(base)}.", {}, found)


def _runs_as_measured(job: Job, variant: Variant, choice: Choice) -> bool:
    """Whether the variant needs no comparison with the search.

    More replicas with as much work each change little, except under FSDP, whose traffic then leaves NVLink.
    """
    if _TO_FIT in choice.exceptions.values():
        return False
    as_much_work = job.global_batch_size * variant.gpus >= variant.global_batch_size * job.gpus
    return job.gpus == variant.gpus or (as_much_work and not variant.layout.get("fsdp"))


def _nearest_variants(job: Job, gpu: Gpu) -> Iterator[Variant]:
    """For each GPU and precision that can stand in for the job's, the variant of the nearest size."""
    for key in relatives(gpu):
        for precision in (job.precision, _STAND_IN_PRECISION.get(job.precision)):
            if matching := [v for v in job.variants if (v.gpu, v.precision) == (key, precision)]:
                yield min(matching, key=lambda variant: abs(math.log(variant.gpus / job.gpus)))


def _adapt(
    job: Job, gpu: Gpu, variant: Variant, pins: dict[str, Any], expandable: bool
) -> tuple[Variant, Choice] | None:
    """The variant with the user's values laid over it, unless it no longer applies."""
    as_measured = make_layout(job, variant.layout)
    reach = gpu.nvlink_reach(job.gpus_per_node)
    if (
        job.seq_length != job.published_seq_length
        or any(pins[name] != getattr(as_measured, name) for name in _PARALLELISM if name in pins)
        or (as_measured.tp > reach and "tp" not in pins)
    ):
        return None

    values = dict(variant.layout)
    exceptions: dict[str, str] = {}
    for name in ("cuda_graphs", "buffer_registration") if expandable else ():
        if values.pop(name, None):
            exceptions[name] = "NVIDIA's run has it, but your PYTORCH_CUDA_ALLOC_CONF has expandable segments."
    clash = next(layout_errors(job, make_layout(job, values | pins)), None)
    for name in _EXTRAS if clash else ():
        if values.pop(name, None) and clash:
            exceptions[name] = f"NVIDIA's run has it, but here it is off. {clash.message}"
    layout = make_layout(job, values | pins)
    if not is_valid(job, layout):
        return None

    # NVIDIA's run shows that this fits, which counts for more than our estimate.
    proven = (
        (variant.gpu, variant.precision) == (gpu.key, job.precision)
        and job.gpus >= variant.gpus
        and _needs_no_more_than_measured(job, gpu, layout)
        and replace(layout, cuda_graphs=False) == replace(as_measured, cuda_graphs=False)
    )
    if not (proven and may_fit(job, gpu, layout)):
        tight = "cuda_graphs" not in pins and not fits_comfortably(job, gpu, layout)  # they exclude recompute
        roomier = fit_to_memory(job, gpu, replace(layout, cuda_graphs=False) if tight else layout, pins)
        if not fits_comfortably(job, gpu, roomier):
            return None
        changed = [name for name, value in asdict(roomier).items() if value != getattr(layout, name)]
        if changed and variant.gpu != gpu.key:
            return None  # on a smaller GPU, another layout is likelier to be fast than this one with recompute
        exceptions |= dict.fromkeys(changed, _TO_FIT)
        layout = roomier

    exact = (gpu.key, job.precision, job.gpus, job.global_batch_size)
    if exact == (variant.gpu, variant.precision, variant.gpus, variant.global_batch_size):
        return variant, Choice(layout, "published", f"As in {_name(variant)} ({variant.source}).", exceptions)
    return variant, Choice(layout, "derived", f"Adapted from {_name(variant)}, the nearest one.", exceptions)


def _needs_no_more_than_measured(job: Job, gpu: Gpu, layout: Layout) -> bool:
    """NVIDIA's runs gather MXFP8 weights in 8 bits, drop tokens, and use synthetic data and 16-bit gradients."""
    dropless = job.model.experts and not job.knobs.moe_pad_expert_input_to_capacity
    if job.precision == "mxfp8" or dropless:
        return False
    benchmark = replace(job, synthetic_data=True, grad_reduce_in_fp32=False)
    return usual_memory(job, gpu, layout).total_gib <= usual_memory(benchmark, gpu, layout).total_gib


def _name(variant: Variant) -> str:
    return f"NVIDIA's {variant.precision} run on {variant.gpus} {variant.gpu} with batch {variant.global_batch_size}"


def _step_s(job: Job, gpu: Gpu, layout: Layout) -> float:
    step = estimate_step(job, gpu, layout, usual_overlaps(job, gpu, layout))
    return step.step_s if step else math.inf
