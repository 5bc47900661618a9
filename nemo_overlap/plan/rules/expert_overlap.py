"""Expert overlap: one micro-batch's tokens travel to their experts while another's backward pass computes."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_overlap.plan.estimate.gains import Gains
from nemo_overlap.plan.estimate.memory import estimate_memory, keeps_margin
from nemo_overlap.plan.estimate.stages import recomputes
from nemo_overlap.plan.estimate.step_time import passes_beside_another
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules.decisions import Decisions, Obstacle

_DISPATCHERS = (None, "alltoall", "flex")  # our recipes state none, and have alltoall
_RECOMPUTE_LESS = "Drop the recompute settings, and add nodes if the job then does not fit"


def decide_expert_overlap(job: Job, layout: Layout, decisions: Decisions, gains: Gains | None) -> None:
    """Decides `ep_overlap`. Without `gains`, it is on only if it was asked for."""
    obstacle = next(_obstacles(job, layout), None)
    default, reason = False, "Off unless asked for."
    if gains and not obstacle and decisions.asked(OverlapSettings.ep_overlap) is None:
        with_it = replace(gains.overlaps, ep=True)
        default, reason = gains.verdict(with_it, "Tokens travel to their experts beside another micro-batch's work.")
        if default and not keeps_margin(job, gains.gpu, estimate_memory(job, gains.gpu, layout, with_it)):
            default, reason = False, "The GPU has no memory left for the further layer that it keeps in flight."
    decisions.switch(OverlapSettings.ep_overlap, obstacle, default, reason)


def _obstacles(job: Job, layout: Layout) -> Iterator[Obstacle]:
    """Megatron checks only some of these, and silently ignores the other setting in the rest."""
    if not job.model.experts:
        yield Obstacle("ep-overlap-needs-ep", "The model has no experts.")
    bypassed = {
        "full recompute": (layout.recompute == "full", _RECOMPUTE_LESS),
        "the recompute of moe": (recomputes(layout, "moe"), _RECOMPUTE_LESS),
        "CUDA graphs": (layout.cuda_graphs, "Set cuda_graphs=false"),
        "offload": (layout.offload_layers, "Set offload_layers=0"),
        "FSDP": (layout.fsdp, "Set fsdp=false"),
        "NVFP4": (job.precision == "nvfp4", "Choose another precision"),
    }
    for name, (in_use, way_out) in bypassed.items():
        if in_use:
            yield Obstacle("ep-overlap-conflict", f"Its schedule would bypass {name}. {way_out}.")
    if layout.ep == 1:
        yield Obstacle("ep-overlap-needs-ep", "EP is 1, so no token travels. Set ep above 1.")
    if layout.pp > 1 and not layout.interleaved:
        yield Obstacle("ep-overlap-schedule", f"At PP {layout.pp} only the interleaved schedule has it. Raise vp.")
    if layout.micro_batches(job) < 2 or passes_beside_another(job, layout) <= 0:
        why = f"With {layout.micro_batches(job)} micro-batch(es) no two passes meet. Raise global_batch_size."
        yield Obstacle("ep-overlap-schedule", why)
    yield from (Obstacle("ep-overlap-model", why) for why in _unsuited_model(job))


def suits_model(job: Job) -> bool:
    """Tells whether some layout of this job could have it."""
    return bool(job.model.experts) and job.precision != "nvfp4" and not any(_unsuited_model(job))


def _unsuited_model(job: Job) -> Iterator[str]:
    config = job.config
    if config.moe_token_dispatcher_type not in _DISPATCHERS:
        yield f"It needs model.config.moe_token_dispatcher_type='alltoall', not {config.moe_token_dispatcher_type!r}."
    if config.moe_shared_expert_overlap and job.model.shared_ffn:
        yield "It runs the shared experts itself. Set model.config.moe_shared_expert_overlap=False."
    if job.precision == "fp32" and (job.on_bridge or not job.rehearsal):
        yield "Megatron supports it only in 16 bits. Use bf16."
    if job.adapters or config.mtp_num_layers or not job.model.is_standard_transformer:
        yield "It has been checked only for GPT-style models without adapters or multi-token prediction."
