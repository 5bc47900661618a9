"""Which communication runs beside compute: the part of a plan's settings that the estimates depend on."""

from dataclasses import dataclass

from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings


@dataclass(frozen=True)
class Overlaps:
    tp: bool = False
    p2p: bool = False
    warmup_flush: bool = False  # p2p overlaps also while the pipeline fills and drains
    ep: bool = False
    grad_reduce: bool = False
    param_gather: bool = False
    bucket_size: int | None = None  # None: what choose_bucket_size gives
    deferred_micro_batches: int = 0  # whose embedding weight gradient waits for the pipeline's flush
    context: ContextParallelPlan | None = None  # None: a ring


def overlaps_in_force(job: Job, layout: Layout, settings: OverlapSettings, context: ContextParallelPlan) -> Overlaps:
    """Works out what a plan's settings come to."""
    limit, micro_batches = settings.wgrad_deferral_limit, layout.micro_batches(job)
    deferred = min(limit, micro_batches) if limit > 0 else micro_batches
    return Overlaps(
        tp=settings.tp_comm_overlap,
        p2p=settings.overlap_p2p_comm,
        warmup_flush=settings.overlap_p2p_comm_warmup_flush,
        ep=settings.ep_overlap,
        grad_reduce=settings.overlap_grad_reduce,
        param_gather=settings.overlap_param_gather,
        bucket_size=settings.bucket_size,
        deferred_micro_batches=deferred if settings.defer_embedding_wgrad_compute else 0,
        context=context,
    )
