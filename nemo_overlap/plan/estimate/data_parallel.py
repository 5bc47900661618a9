"""Time to reduce gradients and gather weights, in one step."""

from nemo_overlap.plan.estimate.bucket import CALL_S, choose_bucket_size
from nemo_overlap.plan.estimate.links import group, left_exposed
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.stages import (
    Stage,
    embedding_parameters,
    expert_replicas,
    gathered_weight_bytes,
    gradient_bytes,
    shard_parameters,
    value_bytes,
)
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


def data_parallel_s(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, first: Stage, passes_s: tuple[float, float], drag: float
) -> tuple[float, float]:
    """Returns the total and the exposed seconds of the first stage, which starts first and ends last.

    `passes_s` are the forward and the backward pass of one micro-batch through that stage.
    """
    if layout.replicas == 1 and (not first.experts or expert_replicas(layout) == 1):
        return 0, 0
    instances = layout.optimizer_instances
    ring = group(job, gpu, layout.replicas // instances, layout.tp)
    expert_ring = group(job, gpu, expert_replicas(layout) // instances, layout.etp * layout.ep)
    embedding, vp = min(first.embeddings, embedding_parameters(job, layout)), layout.vp
    bucket = overlaps.bucket_size or choose_bucket_size(job, gpu, layout)

    def transfer_s(layer_bytes: float, embedding_bytes: float, overlapped: bool) -> tuple[float, float]:
        """Returns the seconds for all parameters, and for the embedding's bucket, which no compute can hide."""
        size = bucket if overlapped else first.dense + first.experts + first.embeddings
        calls = first.layers if layout.fsdp else max(1, first.dense / vp / size) + vp - 1
        layers = ring.gather_s(first.dense * layer_bytes, calls) + calls * CALL_S
        if first.experts:
            layers += expert_ring.gather_s(first.experts * layer_bytes, calls)
        whole = layers + ring.gather_s(first.embeddings * embedding_bytes)
        return whole, min(whole, ring.gather_s(max(embedding, bucket) * embedding_bytes))

    def exposed_s(whole: float, end: float, pass_s: float) -> float:
        # Interleaved, each chunk but the first has a whole group of micro-batches to hide behind.
        hideable, window = whole - end, pass_s * (layout.pp * (vp - 1) + 1) / vp
        return end + max(left_exposed(hideable, window, drag), left_exposed(hideable, pass_s, drag) / vp)

    forward, backward = passes_s
    # Without the distributed optimizer gradients are all-reduced, at twice the cost, and nothing is gathered.
    sharded = job.distributed_optimizer or layout.fsdp
    gradient = gradient_bytes(job) * (1 if sharded else 2)
    reduce, reduce_end = transfer_s(gradient, gradient, overlaps.grad_reduce)
    gather, gather_end = transfer_s(gathered_weight_bytes(job), value_bytes(job), overlaps.param_gather)
    between = _between_instances_s(job, gpu, layout, first, bucket)
    if layout.fsdp:  # every micro-batch gathers twice and reduces once, always beside compute
        count = layout.micro_batches(job)
        each = left_exposed(gather, forward, drag) + left_exposed(gather + reduce, backward, drag)
        total = count * (2 * gather + reduce) + between
        return total, min(total, count * each + gather_end + reduce_end + left_exposed(between, backward, drag))
    reduce, reduce_end = reduce + between, reduce_end * (1 + between / reduce) if reduce else between
    exposed = exposed_s(reduce, reduce_end, backward) if overlaps.grad_reduce else reduce
    if not sharded:
        return reduce, exposed
    exposed_gather = exposed_s(gather, gather_end, forward) if overlaps.param_gather else gather
    return reduce + gather, exposed + exposed_gather


def _between_instances_s(job: Job, gpu: Gpu, layout: Layout, stage: Stage, bucket: int) -> float:
    """Times the all-reduce of each rank's shard of the gradients with the same shard in the other instances."""
    instances = layout.optimizer_instances
    if instances == 1:
        return 0
    calls = stage.layers if layout.fsdp else max(1, stage.dense / layout.vp / bucket) + layout.vp - 1
    across = group(job, gpu, instances, layout.replicas // instances * layout.tp)
    return 2 * across.gather_s(shard_parameters(layout, stage) * gradient_bytes(job), calls) + calls * CALL_S
