"""Which communication runs beside compute: the part of a plan's settings that the estimates depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout


@dataclass(frozen=True)
class Overlaps:
    tp: bool
    p2p: bool
    grad_reduce: bool
    param_gather: bool
    bucket_size: int | None = None  # None: what choose_bucket_size gives
    deferred_micro_batches: int = 0  # whose embedding weight gradient waits for the pipeline's flush
    context: Context | None = None  # None: a ring


def usual_context(job: Job, layout: Layout) -> Context:
    """What layouts are compared with: unless the model's config says otherwise a ring, as in every run of the fit."""
    kind, sizes = job.knobs.cp_comm_type, job.knobs.hierarchical_context_parallel_sizes
    ulysses = layout.cp if kind == "a2a" else sizes[0] if kind == "a2a+p2p" and isinstance(sizes, list) and sizes else 1
    return Context(layout.cp, ulysses if ulysses in range(1, layout.cp + 1) else 1)


def usual_overlaps(job: Job, gpu: Gpu, layout: Layout, context: Context | None = None) -> Overlaps:
    """What the rules give when nothing is pinned."""
    tp = (
        layout.tp in (2, 4, 8, 16, 32)
        and layout.sequence_parallel
        and not job.model.experts
        and layout.tp <= gpu.nvlink_reach(job.gpus_per_node)
    )
    replicated = layout.replicas > 1
    context = context or usual_context(job, layout)
    return Overlaps(tp=tp, p2p=layout.interleaved, grad_reduce=replicated, param_gather=replicated, context=context)


def overlaps_in_force(job: Job, layout: Layout, settings: Mapping[str, Any], context: Context) -> Overlaps:
    """What a plan's settings come to."""
    limit, micro_batches = settings["wgrad_deferral_limit"], layout.micro_batches(job)
    deferred = min(limit, micro_batches) if limit > 0 else micro_batches
    return Overlaps(
        tp=settings["tp_comm_overlap"],
        p2p=settings["overlap_p2p_comm"],
        grad_reduce=settings["overlap_grad_reduce"],
        param_gather=settings["overlap_param_gather"],
        bucket_size=settings["bucket_size"],
        deferred_micro_batches=deferred if settings["defer_embedding_wgrad_compute"] else 0,
        context=context,
    )
