"""Data-parallel overlap: gradients leave during the backward pass, weights arrive during the forward pass."""

from dataclasses import replace

from nemo_overlap.plan.estimate.bucket import choose_bucket_size
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.findings import error
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.decisions import Decisions, Obstacle


def decide_data_overlap(job: Job, gpu: Gpu, layout: Layout, decisions: Decisions) -> None:
    switch_data_overlap(job, layout, decisions)
    gathers = decisions[OverlapSettings.overlap_param_gather]
    if gathers and not decisions[OverlapSettings.overlap_grad_reduce]:
        message = "overlap_param_gather=True needs overlap_grad_reduce, which is off. Turn both on, or both off."
        decisions.findings.append(error("param-overlap-needs-grad-overlap", message))

    never = nemo_quirks.OPTIMIZER_STEP_OVERLAP
    decisions.switch(OverlapSettings.overlap_param_gather_with_optimizer_step, never, False, never.why)

    obstacle = None
    if not (gathers and layout.interleaved):
        obstacle = Obstacle("align-needs-interleaving", "It needs parameter overlap and an interleaved pipeline.")
    reason = "All stages start their gathers and reductions together, so that none holds up the rest."
    decisions.switch(OverlapSettings.align_param_gather, obstacle, True, reason)

    decide_bucket_size(job, gpu, layout, decisions)


def switch_data_overlap(job: Job, layout: Layout, decisions: Decisions) -> None:
    obstacle = None
    if layout.replicas == 1:
        obstacle = Obstacle("dp-overlap-needs-replicas", "DP x CP is 1, so no gradient or weight is exchanged.")
    elif not job.megatron_ddp:
        obstacle = Obstacle("dp-overlap-needs-megatron-ddp", "The strategy has PyTorch's DDP. Use ddp='megatron'.")

    if not job.distributed_optimizer:
        default, reason = False, "Off unless asked for, without the distributed optimizer."
    elif why_not := nemo_quirks.why_no_gradient_overlap(layout, decisions.request):
        default, reason = False, why_not
    else:
        default = True
        reason = f"DP x CP = {layout.replicas}: each bucket is reduced while the backward pass fills the next."
    reduces = decisions.switch(OverlapSettings.overlap_grad_reduce, obstacle, default, reason)

    if not (obstacle or job.distributed_optimizer):
        obstacle = Obstacle("param-overlap-needs-optimizer", "Only the distributed optimizer gathers weights.")
    reason = "The forward pass starts while later weights are gathered." if reduces else "It needs gradient overlap."
    decisions.switch(OverlapSettings.overlap_param_gather, obstacle, reduces, reason)


def decide_bucket_size(job: Job, gpu: Gpu, layout: Layout, decisions: Decisions) -> None:
    bucket_size = OverlapSettings.bucket_size
    if decisions.asked(bucket_size):
        decisions.grant(bucket_size)
    elif not decisions[OverlapSettings.overlap_grad_reduce]:
        decisions.decide(bucket_size, None, "Without gradient overlap there is one bucket.")
    elif not decisions.request.tunes and job.link_gbps is None:
        decisions.decide(bucket_size, nemo_quirks.BUCKET_SIZE, *nemo_quirks.BUCKET_SIZE_WHY)
    else:
        link = f"{job.link_gbps or gpu.link_gbps:g} Gb/s a GPU"
        reason = f"A bucket of this many parameters fills the links of {layout.replicas} ranks at {link}."
        decisions.decide(bucket_size, choose_bucket_size(job, gpu, layout), reason, "estimated")
    _guard_reshardable_checkpoint(job, decisions)


def keep_nemos_bucket_if_faster(
    job: Job, gpu: Gpu, layout: Layout, context: ContextParallelPlan, decisions: Decisions
) -> None:
    """The rule for a bucket accepts a tenth of latency, which shows where the reduction is not hidden anyway."""
    bucket_size = OverlapSettings.bucket_size
    if decisions.whys[bucket_size.name].origin != "estimated":
        return
    overlaps = overlaps_in_force(job, layout, decisions.overlap_settings(), context)
    ours = estimate_step(job, gpu, layout, overlaps)
    nemos = estimate_step(job, gpu, layout, replace(overlaps, bucket_size=nemo_quirks.BUCKET_SIZE))
    if ours and nemos and nemos.step_s < ours.step_s:
        reason = "NeMo's default, in parameter elements, which is predicted faster here than our rule's."
        decisions.decide(bucket_size, nemo_quirks.BUCKET_SIZE, reason, "estimated")


def _guard_reshardable_checkpoint(job: Job, decisions: Decisions) -> None:
    if not (job.config.ckpt_optim_fully_reshardable and job.distributed_optimizer):
        return
    whole = 2 * job.model.parameters  # beyond any rank's share, with norms and biases
    size = decisions[OverlapSettings.bucket_size]
    if not decisions[OverlapSettings.overlap_grad_reduce] or size is None or size >= whole:
        return
    defect = "With ckpt_optim_fully_reshardable, Megatron saves wrong optimizer state where buckets are padded."
    if decisions.asked(OverlapSettings.bucket_size) or not decisions.request.corrects or job.model.tied_embeddings:
        way_out = "Use the default checkpoint format, or set overlap_grad_reduce=False."
        decisions.findings.append(error("reshardable-with-buckets", f"bucket_size={size}. {defect} {way_out}"))
    else:
        decisions.decide(OverlapSettings.bucket_size, whole, f"One bucket. {defect}", "derived")
        way_out = "The default checkpoint format allows buckets."
        decisions.fall_back("reshardable-with-buckets", f"Using one bucket, which hides little. {defect} {way_out}")
