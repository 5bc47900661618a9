"""Data-parallel overlap: gradients leave during the backward pass, weights arrive during the forward pass."""

from nemo_overlap.plan.estimate.bucket import choose_bucket_size
from nemo_overlap.plan.findings import error
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import YOURS, Ledger, Obstacle

NEMO_BUCKET_SIZE = 128 * 1024**2


def decide_data_overlap(job: Job, gpu: Gpu, layout: Layout, ledger: Ledger) -> None:
    asked = ledger.request.settings
    alone = None
    if layout.replicas == 1:
        alone = Obstacle("dp-overlap-needs-replicas", "DP x CP is 1, so no gradient or weight is exchanged.")

    if not job.distributed_optimizer:
        default, reason = False, "Off unless asked for, without the distributed optimizer."
    elif ledger.request.mode == "stock" and layout.dp == 1:
        default, reason = False, "NeMo's callback turns it off at DP 1, though CP ranks reduce gradients too."
    else:
        default = True
        reason = f"DP x CP = {layout.replicas}: each bucket is reduced while the backward pass fills the next."
    reduces = ledger.switch("overlap_grad_reduce", alone, default, reason)

    obstacle = alone
    if not (obstacle or job.distributed_optimizer):
        obstacle = Obstacle("param-overlap-needs-optimizer", "Only the distributed optimizer gathers weights.")
    reason = "The forward pass starts while later weights are gathered." if reduces else "It needs gradient overlap."
    gathers = ledger.switch("overlap_param_gather", obstacle, reduces, reason)
    if asked.get("overlap_param_gather") and gathers and not reduces:
        message = "overlap_param_gather=True needs overlap_grad_reduce, which is off. Turn both on, or both off."
        ledger.findings.append(error("param-overlap-needs-grad-overlap", message))

    why = "Megatron does not support it with distributed checkpoints, and NeMo would turn bucketing off for it."
    ledger.switch("overlap_param_gather_with_optimizer_step", Obstacle("optimizer-step-overlap", why), False, why)

    obstacle = None
    if not (gathers and layout.interleaved):
        obstacle = Obstacle("align-needs-interleaving", "It needs parameter overlap and an interleaved pipeline.")
    reason = "Interleaved: all stages start their gathers and reductions together, so that none holds up the rest."
    ledger.switch("align_param_gather", obstacle, True, reason)

    _decide_bucket_size(job, gpu, layout, ledger)
    _guard_reshardable_checkpoint(job, ledger)


def _decide_bucket_size(job: Job, gpu: Gpu, layout: Layout, ledger: Ledger) -> None:
    if size := ledger.request.settings.get("bucket_size"):
        ledger.decide("bucket_size", size, YOURS)
    elif not ledger.settings["overlap_grad_reduce"]:
        ledger.decide("bucket_size", None, "Without gradient overlap there is one bucket.")
    elif ledger.request.mode != "tuned" and job.link_gbps is None:
        reason = "NeMo's default, in parameter elements; a checkpoint resumes only with the size that wrote it."
        ledger.decide("bucket_size", NEMO_BUCKET_SIZE, reason, "default")
    else:
        link = f"{job.link_gbps or gpu.link_gbps:g} Gb/s a GPU"
        reason = f"In parameter elements: bandwidth-bound over {layout.replicas} ranks at {link}, with little exposed."
        ledger.decide("bucket_size", choose_bucket_size(job, gpu, layout), reason, "estimated")


def _guard_reshardable_checkpoint(job: Job, ledger: Ledger) -> None:
    if not (job.knobs.ckpt_optim_fully_reshardable and job.distributed_optimizer):
        return
    whole = 2 * job.model.parameters  # beyond any rank's share, with norms and biases
    size = ledger.settings["bucket_size"]
    if not ledger.settings["overlap_grad_reduce"] or size >= whole:
        return
    defect = "With ckpt_optim_fully_reshardable, Megatron saves wrong optimizer state where buckets are padded."
    if "bucket_size" in ledger.request.settings or ledger.request.mode == "stock" or job.model.tied_embeddings:
        way_out = "Use the default checkpoint format, or set overlap_grad_reduce=False."
        ledger.findings.append(error("reshardable-with-buckets", f"bucket_size={size}. {defect} {way_out}"))
    else:
        ledger.decide("bucket_size", whole, f"One bucket. {defect}", "derived")
        way_out = "The default checkpoint format allows buckets."
        ledger.fall_back("reshardable-with-buckets", f"Using one bucket, which hides little. {defect} {way_out}")
