"""Pipeline-parallel overlap: how activations travel, and the embedding gradient that can wait for the flush."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_overlap.plan.estimate.deferral import DeferralCosts
from nemo_overlap.plan.estimate.gains import Gains
from nemo_overlap.plan.estimate.margin import LEAST_GAIN, is_poor_trade, is_thrifty
from nemo_overlap.plan.estimate.memory import can_estimate
from nemo_overlap.plan.estimate.overlaps import Overlaps, overlaps_in_force
from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.decisions import Decisions, Obstacle
from nemo_overlap.plan.rules.layout_validity import is_valid

# NVIDIA's smallest. Megatron's own default, 0, holds every micro-batch, and all of a validation run.
_USUAL_DEFERRAL_LIMIT = 22
_AS_MANY_AS_FIT = "It is as many micro-batches as fit in memory."


class _Limit(NamedTuple):
    micro_batches: int  # 0: nothing is deferred
    reason: str  # for a limit below the usual one


def decide_p2p(layout: Layout, decisions: Decisions) -> None:
    switch_p2p(layout, decisions)
    if decisions[OverlapSettings.overlap_p2p_comm] and decisions.asked(OverlapSettings.batch_p2p_comm):
        message = "overlap_p2p_comm and batch_p2p_comm are both on, which Megatron refuses. Turn one off."
        decisions.findings.append(error("p2p-both", message))
    decisions.findings += schedule_errors(layout, decisions)


def switch_p2p(layout: Layout, decisions: Decisions) -> None:
    no_pipeline = Obstacle("p2p-needs-pp", "PP is 1, so nothing is sent.") if layout.pp == 1 else None
    if not layout.interleaved:
        default, reason = False, "Only the interleaved schedule has other work to do while activations travel."
    elif decisions.asked(OverlapSettings.batch_p2p_comm) and nemo_quirks.batching_ends_p2p_overlap(decisions.request):
        default, reason = False, "You asked for batched p2p, which excludes it."
    else:
        default, reason = True, f"With VP {layout.vp}, one chunk computes while another's activations travel."
    overlap = decisions.switch(OverlapSettings.overlap_p2p_comm, no_pipeline, default, reason)
    reason = (
        "Batched sends cannot be overlapped, and these are."
        if overlap
        else "Without overlap, one batched exchange is cheapest."
    )
    decisions.switch(OverlapSettings.batch_p2p_comm, no_pipeline, not overlap, reason)


def schedule_errors(layout: Layout, decisions: Decisions) -> Iterator[Finding]:
    """Yields what this layout's schedule cannot do with the p2p settings, and another layout's could."""
    overlap, batch = decisions[OverlapSettings.overlap_p2p_comm], decisions[OverlapSettings.batch_p2p_comm]
    if overlap and not layout.interleaved:
        message = f"overlap_p2p_comm=True fails at the first step with PP {layout.pp} and VP 1. Drop it, or raise vp."
        yield error("p2p-overlap-needs-vp", message)
    if layout.interleaved and layout.pp == 2 and not overlap:
        message = (
            f"At PP 2, interleaving (VP {layout.vp}) needs overlap_p2p_comm: both neighbours are the same rank, and a "
            "batched exchange can mix their tensors up. Turn it on, set vp=1, or raise pp."
        )
        yield error("interleaving-needs-p2p-overlap", message)
    if decisions.asked(OverlapSettings.overlap_p2p_comm_warmup_flush) and (batch or not overlap):
        message = "overlap_p2p_comm_warmup_flush=True needs overlapped, unbatched p2p, and so VP above 1. Turn it off."
        yield error("warmup-flush-needs-p2p-overlap", message)


def decide_warmup_flush(decisions: Decisions, gains: Gains | None) -> None:
    """Decides whether sends overlap outside the steady phase. Without `gains`, they do only if that was asked for."""
    setting, default = OverlapSettings.overlap_p2p_comm_warmup_flush, False
    if not decisions[OverlapSettings.overlap_p2p_comm]:
        reason = "It needs overlapped p2p."
    elif gains and decisions.asked(setting) is None:
        purpose = "A stage computes beside its sends also while the pipeline fills and drains."
        default, reason = gains.verdict(replace(gains.overlaps, warmup_flush=True), purpose)
    else:
        reason = "Off unless asked for."
    decisions.switch(setting, None, default, reason)


def decide_deferral(
    job: Job, hardware: Hardware, layout: Layout, context: ContextParallelPlan, decisions: Decisions
) -> None:
    """Decides whether the embedding's weight gradient is deferred, and how far. The other overlaps come first."""
    usual = job.deferral_limit or _USUAL_DEFERRAL_LIMIT
    others = overlaps_in_force(job, layout, decisions.overlap_settings(), context)
    asked = bool(decisions.asked(OverlapSettings.defer_embedding_wgrad_compute))
    limit = OverlapSettings.wgrad_deferral_limit
    if limit in decisions.request.pins:  # no margin overrules it; the plan reports one that it eats into
        job = replace(job, spare_memory_gib=0)
    affordable, why_lower = _affordable_limit(job, hardware.gpu, layout, others, usual, asked)
    if job.deferral_limit is None:
        default, reason = False, "NVIDIA's recipe for this model does not ask for it."
    elif affordable < 2:
        default, reason = False, why_lower
    else:
        default = True
        reason = "The output layer's weight gradient is computed while the pipeline drains."
    obstacle = next(_deferral_obstacles(job, hardware, layout, decisions), None)

    if not decisions.switch(OverlapSettings.defer_embedding_wgrad_compute, obstacle, default, reason):
        decisions.decide(limit, 0, "Nothing is deferred.")
        decisions.report_unused(limit, OverlapSettings.defer_embedding_wgrad_compute)
    elif limit in decisions.request.pins:
        decisions.grant(limit)
    elif not decisions.request.corrects:
        decisions.decide(limit, nemo_quirks.DEFERRAL_LIMIT, *nemo_quirks.DEFERRAL_LIMIT_WHY)
    elif affordable < usual:
        decisions.decide(limit, max(affordable, 2), why_lower if affordable else _AS_MANY_AS_FIT, "estimated")
    elif job.deferral_limit and not job.rehearsal:
        decisions.decide(limit, usual, "As in NeMo 2.7.3's performance recipe.", "published")
    else:
        decisions.decide(limit, usual, "The limit bounds the memory that deferral holds.", "default")

    if decisions[limit] in (-1, 1):
        message = f"wgrad_deferral_limit={decisions[limit]} crashes Megatron. Use 2 or more, or 0 for no limit."
        decisions.findings.append(error("deferral-limit", message))


def _deferral_obstacles(job: Job, hardware: Hardware, layout: Layout, decisions: Decisions) -> Iterator[Obstacle]:
    def obstacle(code: str, why: str) -> Obstacle:
        return Obstacle(code, why, harmful=True)

    if layout.pp == 1:
        yield obstacle("deferral-needs-pp", "PP is 1, where Megatron never adds the deferred gradients.")
    if not hardware.apex or job.config.gradient_accumulation_fusion is False:
        yield obstacle("deferral-needs-fusion", "It needs gradient_accumulation_fusion, and so Apex.")
    if not (job.rehearsal or (hardware.transformer_engine and job.te_layers)):
        yield obstacle("deferral-needs-te", "Megatron's own linear layers fail with it; it needs Transformer Engine's.")
    if layout.micro_batches(job) < 2 or job.config.rampup_batch_size:
        yield obstacle("deferral-limit", "Megatron's deferral crashes in a step with a single micro-batch.")
    if job.config.mtp_num_layers or job.adapters:
        why = "With multi-token prediction or frozen weights we cannot guarantee an exact output-layer gradient."
        yield obstacle("deferral-not-exact", why)
    if not decisions.request.corrects and decisions[OverlapSettings.overlap_grad_reduce]:
        why = "With overlap_grad_reduce, Megatron reduces that gradient before it is complete, and trains wrongly."
        yield obstacle("deferral-not-exact", why)


def _affordable_limit(job: Job, gpu: Gpu, layout: Layout, others: Overlaps, wanted: int, asked: bool) -> _Limit:
    """Finds the largest limit up to `wanted` whose memory the job has, and is willing to spend."""
    if layout.pp == 1 or not (can_estimate(job, gpu) and is_valid(job, layout)):
        return _Limit(wanted, "")
    costs = DeferralCosts(job, gpu, layout, others)
    most = costs.largest_that_fits(wanted)
    if not most:
        return _Limit(0, "The last stage has no memory left to hold deferred gradients.")
    if layout.stated_chunks and (helpful := costs.largest_that_helps(most)) < most:
        return _Limit(helpful, "The last stage is not the slowest, so deferring more would only make the step longer.")
    if not is_thrifty(job, gpu) or (free := costs.largest_that_is_free(most)) == most:
        return _Limit(most, _AS_MANY_AS_FIT)

    enough = costs.smallest_as_fast_as(most)
    if not asked and is_poor_trade(costs.at(enough), costs.at(free)):
        extra_gib = costs.at(enough).gib - costs.at(free).gib
        trade = f"would take {extra_gib:.1f} GiB for a predicted gain under {LEAST_GAIN:.0%}."
        if is_poor_trade(costs.at(enough), costs.at(0)):
            return _Limit(0, f"It {trade}")
        return _Limit(free, f"More micro-batches {trade}")
    if costs.at(most).gib > costs.at(max(enough, free)).gib:
        return _Limit(max(enough, free), "More micro-batches would take memory, and gain nothing.")
    return _Limit(most, _AS_MANY_AS_FIT)
