"""Pipeline-parallel overlap: how activations travel, and the embedding gradient that can wait for the flush."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_overlap.plan.capacity import can_estimate
from nemo_overlap.plan.estimate.memory import estimate_memory, fits
from nemo_overlap.plan.estimate.overlaps import usual_overlaps
from nemo_overlap.plan.findings import error
from nemo_overlap.plan.hardware import Gpu, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import YOURS, Ledger, Obstacle

# NVIDIA's smallest. Megatron's own default, 0, holds every micro-batch, and all of a validation run.
_USUAL_DEFERRAL_LIMIT = 22


def decide_p2p(job: Job, layout: Layout, ledger: Ledger) -> None:
    asked, stock = ledger.request.settings, ledger.request.mode == "stock"
    no_pipeline = Obstacle("p2p-needs-pp", "PP is 1, so nothing is sent.") if layout.pp == 1 else None
    if not layout.interleaved:
        default, reason = False, "Only the interleaved schedule has other work to do while activations travel."
    elif asked.get("batch_p2p_comm") and not stock:
        default, reason = False, "You asked for batched p2p, which excludes it."
    else:
        default, reason = True, f"Interleaved (VP {layout.vp}): one chunk computes while another's activations travel."
    overlap = ledger.switch("overlap_p2p_comm", no_pipeline, default, reason)
    reason = "It excludes overlapped p2p." if overlap else "Without overlap, one batched exchange is cheapest."
    batch = ledger.switch("batch_p2p_comm", no_pipeline, not overlap, reason)

    if overlap and asked.get("batch_p2p_comm"):
        message = "overlap_p2p_comm and batch_p2p_comm are both on, which Megatron refuses. Turn one off."
        ledger.findings.append(error("p2p-both", message))
    if overlap and not layout.interleaved:
        message = f"overlap_p2p_comm=True fails at the first step with PP {layout.pp} and VP 1. Drop it, or raise vp."
        ledger.findings.append(error("p2p-overlap-needs-vp", message))
    if layout.interleaved and layout.pp == 2 and not overlap:
        message = (
            f"At PP 2, interleaving (VP {layout.vp}) needs overlap_p2p_comm: both neighbours are the same rank, and a "
            "batched exchange can mix their tensors up. Turn it on, set vp=1, or raise pp."
        )
        ledger.findings.append(error("interleaving-needs-p2p-overlap", message))
    if job.knobs.overlap_p2p_comm_warmup_flush and (batch or not overlap):
        message = "overlap_p2p_comm_warmup_flush=True needs overlapped, unbatched p2p, and so VP above 1. Turn it off."
        ledger.findings.append(error("warmup-flush-needs-p2p-overlap", message))


def decide_deferral(job: Job, hardware: Hardware, layout: Layout, ledger: Ledger) -> None:
    """Comes after data parallelism, since gradient overlap is one of its obstacles."""
    asked = ledger.request.settings
    limit = asked.get("wgrad_deferral_limit", -1 if ledger.request.mode == "stock" else None)
    usual = job.deferral_limit or _USUAL_DEFERRAL_LIMIT
    affordable = _affordable_limit(job, hardware.gpu, layout, usual)
    if job.deferral_limit is None:
        default, reason = False, "NVIDIA's recipe for this model does not ask for it."
    elif affordable < 2:
        default, reason = False, "The last stage has no memory left to hold deferred gradients."
    else:
        default = True
        reason = "The output layer's weight gradient fills the pipeline's flush; its reduction waits for it."
    obstacle = next(_deferral_obstacles(job, hardware, layout, ledger), None)
    if not ledger.switch("defer_embedding_wgrad_compute", obstacle, default, reason):
        ledger.decide("wgrad_deferral_limit", 0, "Nothing is deferred.")
    elif limit is not None:
        ledger.decide("wgrad_deferral_limit", limit, YOURS)
    elif affordable < usual:
        ledger.decide(
            "wgrad_deferral_limit", max(affordable, 2), "As many micro-batches as fit in memory.", "estimated"
        )
    elif job.deferral_limit and not job.rehearsal:
        ledger.decide("wgrad_deferral_limit", usual, "As in NeMo 2.7.3's performance recipe.", "published")
    else:
        ledger.decide("wgrad_deferral_limit", usual, "A bound on the memory that deferral holds.", "default")

    if limit in (-1, 1) and ledger.settings["defer_embedding_wgrad_compute"]:
        message = f"wgrad_deferral_limit={limit} crashes Megatron's drain. Use 2 or more, or 0 for no limit."
        ledger.findings.append(error("deferral-limit", message))


def _deferral_obstacles(job: Job, hardware: Hardware, layout: Layout, ledger: Ledger) -> Iterator[Obstacle]:
    def obstacle(code: str, why: str) -> Obstacle:
        return Obstacle(code, why, harmful=True)

    if layout.pp == 1:
        yield obstacle("deferral-needs-pp", "PP is 1, so nothing would drain the deferred gradients.")
    if not hardware.apex or job.knobs.gradient_accumulation_fusion is False:
        yield obstacle("deferral-needs-fusion", "It needs gradient_accumulation_fusion, and so Apex.")
    if not (job.rehearsal or (hardware.transformer_engine and job.te_layers)):
        yield obstacle("deferral-needs-te", "Megatron's own linear layers fail with it; it needs Transformer Engine's.")
    if layout.micro_batches(job) < 2 or job.knobs.rampup_batch_size:
        yield obstacle("deferral-limit", "Megatron's drain crashes in a step with a single micro-batch.")
    if job.knobs.mtp_num_layers or job.adapters:
        why = "With multi-token prediction or frozen weights we cannot guarantee an exact output-layer gradient."
        yield obstacle("deferral-not-exact", why)
    if ledger.request.mode == "stock" and ledger.settings["overlap_grad_reduce"]:
        why = "With overlap_grad_reduce, Megatron reduces that gradient before it is complete, and trains wrongly."
        yield obstacle("deferral-not-exact", why)


def _affordable_limit(job: Job, gpu: Gpu, layout: Layout, wanted: int) -> int:
    """The largest limit up to `wanted` that fits, or at least does not raise the peak."""
    if layout.pp == 1 or not can_estimate(job, gpu):
        return wanted
    usual = usual_overlaps(job, gpu, layout)
    without = estimate_memory(job, gpu, layout, usual).total_gib
    for limit in range(wanted, 1, -1):
        deferred = min(limit, layout.micro_batches(job))
        memory = estimate_memory(job, gpu, layout, replace(usual, deferred_micro_batches=deferred))
        if fits(memory, gpu) or memory.total_gib <= without:
            return limit
    return 0
