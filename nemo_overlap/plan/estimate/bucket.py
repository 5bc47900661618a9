"""The size of a data-parallel bucket."""

from nemo_overlap.plan.estimate.links import NETWORK_EFFICIENCY, group
from nemo_overlap.plan.estimate.stages import gradient_bytes, stage_at
from nemo_overlap.plan.records.hardware import CPU, Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

CALL_S = 30e-6  # to launch one collective and wait on it
GLOO_HOP_S = 600e-6  # the median reduce-scatter of 64 elements between two CPU ranks, on loopback
TRANSFER_OVER_LATENCY = 9  # so that a bucket moves at 90% of the link's rate
FEWEST_BUCKETS = 8  # the last one has no backward pass left to hide behind
LARGEST = 2**29  # a GiB in bf16, at which measured collectives have reached their full rate


def choose_bucket_size(job: Job, gpu: Gpu, layout: Layout) -> int:
    """Chooses the smallest power of two of elements that is bandwidth-bound and gives enough buckets of like size."""
    ring = group(job, gpu, max(2, layout.replicas // layout.optimizer_instances), layout.tp)
    if gpu is CPU:  # gloo goes through the network, also within a node
        rate = (job.link_gbps or gpu.link_gbps) * 1e9 / 8 * NETWORK_EFFICIENCY
        ring = ring._replace(ring_rate=rate, hop_s=GLOO_HOP_S)
    latency_s = CALL_S + (ring.size - 1) * ring.hop_s
    element_s = ring.gather_s(gradient_bytes(job), calls=0)
    bandwidth_bound = 1 << int(TRANSFER_OVER_LATENCY * latency_s / element_s).bit_length()
    # Megatron cuts only the first chunk of the first stage into buckets.
    first = stage_at(job, layout, 0)
    bucketed = (first.dense + first.experts) / layout.vp + first.embeddings
    largest = 1 << max(0, int(bucketed / FEWEST_BUCKETS).bit_length() - 1)
    return min(max(bandwidth_bound, _as_large_as_a_weight(job, layout)), largest, LARGEST)


def _as_large_as_a_weight(job: Job, layout: Layout) -> int:
    """Keeps the buckets alike, though none ends inside a weight.

    Megatron gathers only one bucket ahead, so a large one is not hidden by the compute of a small one before it.
    """
    model, ranks = job.model, layout.etp if job.model.experts else layout.tp
    weight = model.hidden * model.ffn * (1 + model.gated_mlp) // ranks
    return 1 << max(0, weight.bit_length() - 1)
