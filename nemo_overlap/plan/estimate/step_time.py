"""The time of one training step, and where it goes."""

from dataclasses import dataclass
from math import log2

from nemo_overlap.plan.estimate.activations import chunks_in_flight, layer_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.data_parallel import data_parallel_s
from nemo_overlap.plan.estimate.fitted import FITTED, MEDIAN_ERROR, P90_ERROR
from nemo_overlap.plan.estimate.flops import model_flops_per_token, peak_tflops
from nemo_overlap.plan.estimate.kernels import sustained_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.links import group, host_rate, left_exposed
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.stages import (
    Stage,
    distinct_stages,
    expert_replicas,
    gradient_bytes,
    recomputed_layers,
    value_bytes,
)
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout

__all__ = ["MEDIAN_ERROR", "P90_ERROR", "StepTime", "estimate_step", "least_step_s", "step_from_layer"]

OPTIMIZER_BYTES = 40  # read and written for each parameter by the gradient's norm, clipping, Adam and the cast
LIGHT_DRAG = 1 / 3  # registered buffers need about 5 SMs in place of 16, and offload only memory bandwidth
STEP_OVERHEAD_S = 0.01  # the loss and the norm are reduced and read on the host, and the next batch is fetched


@dataclass(frozen=True)
class StepTime:
    """Seconds of one step, on the slowest stage."""

    compute_s: float  # with recompute
    bubble_s: float
    total_s: dict[str, float]  # communication, by tp, pp, dp, cp and ep
    exposed_s: dict[str, float]  # what each adds to the step, its drag on the compute beside it included
    launch_s: float  # the GPU waits for the host
    offload_s: float
    optimizer_s: float
    stragglers_s: float
    step_s: float
    tokens_per_s_per_gpu: float
    mfu: float

    @property
    def parts(self) -> dict[str, float]:
        """They sum to `step_s`."""
        return {
            "compute": self.compute_s,
            "bubble": self.bubble_s,
            **self.exposed_s,
            "launch": self.launch_s,
            "offload": self.offload_s,
            "optimizer": self.optimizer_s,
            "stragglers": self.stragglers_s,
        }


def estimate_step(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, constants: Constants = FITTED
) -> StepTime | None:
    """None where the GPU has no quoted peak for the precision, or the model's numbers do not describe its work."""
    if not (peak_tflops(job, gpu) and gpu.memory_gb_per_s and job.model.plain):
        return None
    layer = layer_time(job, gpu, layout, overlaps.tp, constants, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer, constants)


def least_step_s(job: Job, layer: LayerTime, micro_batches: int, pp: int, vp: int, recomputed: float) -> float:
    """A cheap lower bound on `step_s`: evenly loaded stages and their bubble, with a `recomputed` share of layers."""
    stage = job.model.layers * (layer.whole + recomputed * layer.forward) / pp
    slowest = stage + layer.output_layer / pp
    return (micro_batches * slowest + (pp - 1) * stage / vp) * (1 + _straggling(job, FITTED))


def step_from_layer(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, layer: LayerTime, constants: Constants = FITTED
) -> StepTime:
    """For a caller that has many layouts with the same `layer`."""
    pp, vp, count = layout.pp, layout.vp, max(1, layout.micro_batches(job))

    def layers_s(stage: Stage) -> float:
        return stage.layers * layer.whole + recomputed_layers(stage, layout) * layer.forward

    stages = distinct_stages(job, layout)
    slowest = max(stages, key=lambda stage: layers_s(stage) + stage.last * layer.output_layer)
    layers, again = count * slowest.layers, count * recomputed_layers(slowest, layout)
    compute = layers * layer.compute + again * layer.forward_compute + count * slowest.last * layer.output_layer
    total = {name: layers * kind.total + again * kind.forward_total for name, kind in layer.traffic.items()}
    exposed = {name: layers * kind.exposed + again * kind.forward_exposed for name, kind in layer.traffic.items()}
    memory_rate = sustained_rates(job, gpu, constants).memory
    if layout.fsdp:
        compute += count * _fsdp_copy_bytes(job, gpu, layout, slowest) / memory_rate

    bubble = (pp - 1) * max(map(layers_s, stages)) / vp
    if slowest.last:  # deferred weight gradients fill the flush, which is the backward share of the bubble
        bubble -= min(min(overlaps.deferred_micro_batches, count) * layer.output_weight_gradient, bubble * 2 / 3)

    first = stages[0]
    forward = first.layers * layer.forward + first.last * layer.output_layer / 3
    passes = forward, layers_s(first) + first.last * layer.output_layer - forward
    total["pp"], exposed["pp"] = _pipeline_s(job, gpu, layout, overlaps.p2p, passes, constants.drag)
    drag = constants.drag * (LIGHT_DRAG if layout.buffer_registration else 1)
    total["dp"], exposed["dp"] = data_parallel_s(job, gpu, layout, overlaps, first, passes, drag)

    offload = 0.0
    if layout.offload_layers:
        transfer = layout.offload_layers * layer_bytes(job, layout, overlaps.context) / host_rate(gpu)
        offload = count * sum(left_exposed(transfer, pass_s, constants.drag * LIGHT_DRAG) for pass_s in passes)

    launch = (layers + again / 2) * layer.launch
    optimizer = _optimizer_bytes(job, layout, first) / memory_rate + STEP_OVERHEAD_S
    alone = compute + bubble + sum(exposed.values()) + launch + offload + optimizer
    stragglers = alone * _straggling(job, constants)
    step = alone + stragglers
    tokens = job.global_batch_size * job.seq_length / (step * layout.gpus)
    peak = peak_tflops(job, gpu) or gpu.bf16_tflops or 1
    mfu = tokens * model_flops_per_token(job.model, job.seq_length) / (peak * 1e12)
    return StepTime(compute, bubble, total, exposed, launch, offload, optimizer, stragglers, step, tokens, mfu)


def _straggling(job: Job, constants: Constants) -> float:
    return constants.straggling * log2(job.gpus)


def _pipeline_s(
    job: Job, gpu: Gpu, layout: Layout, overlap: bool, passes_s: tuple[float, float], drag: float
) -> tuple[float, float]:
    """Total and exposed time of the sends between stages."""
    pp, vp = layout.pp, layout.vp
    if pp == 1:
        return 0, 0
    share = layout.tokens_per_micro_batch(job) * job.model.hidden * value_bytes(job) / layout.tp
    send = group(job, gpu, pp, max(1, layout.gpus // pp)).send_s(share)
    count = max(1, layout.micro_batches(job))
    total = 2 * send * (count * vp + pp - 1)
    if not overlap:
        return total, total
    # Unless asked, Megatron overlaps only the steady phase: the sends of the warm-up and of the flush block.
    blocking = 0 if job.knobs.overlap_p2p_comm_warmup_flush else chunks_in_flight(job, count, pp, vp, pp - 1) - 1
    hidden = sum(send - left_exposed(send, pass_s / vp, drag) for pass_s in passes_s)
    return total, total - (count * vp - blocking) * hidden


def _fsdp_copy_bytes(job: Job, gpu: Gpu, layout: Layout, stage: Stage) -> float:
    """For each micro-batch. NeMo's FSDP has no fused accumulation, so gradients are copied into their bucket."""
    transposes = job.fp8 and not gpu.blackwell_or_newer and not layout.keep_fp8_transpose_cache
    held = stage.dense + stage.experts + stage.embeddings
    return held * (value_bytes(job) + 2 * transposes)


def _optimizer_bytes(job: Job, layout: Layout, stage: Stage) -> float:
    held = stage.dense + stage.experts + stage.embeddings
    shard = (stage.dense + stage.embeddings) / layout.replicas + stage.experts / expert_replicas(layout)
    if layout.fsdp:
        return shard * OPTIMIZER_BYTES
    # The whole gradient buffer is zeroed, and FP8 weights are cast or transposed once a step.
    return (shard if job.distributed_optimizer else held) * OPTIMIZER_BYTES + held * (gradient_bytes(job) + 3 * job.fp8)
