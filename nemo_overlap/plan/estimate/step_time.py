"""The time of one training step, and where it goes."""

from math import log2

from nemo_overlap.plan.estimate.activations import chunks_in_flight, layer_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.data_parallel import data_parallel_s
from nemo_overlap.plan.estimate.fitted import FITTED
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
    trained_part,
    value_bytes,
)
from nemo_overlap.plan.records.estimate import StepTime
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

OPTIMIZER_BYTES = 40  # read and written for each parameter by the gradient's norm, clipping, Adam and the cast
LIGHT_DRAG = 1 / 3  # registered buffers need about 5 SMs in place of 16, and offload only memory bandwidth
STEP_OVERHEAD_S = 0.01  # the loss and the norm are reduced and read on the host, and the next batch is fetched


def estimate_step(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, constants: Constants = FITTED
) -> StepTime | None:
    """Estimates a step. Gives None without a quoted peak for the precision, or for a model that is not standard."""
    if not (peak_tflops(job, gpu) and gpu.memory_gb_per_s and job.is_modelled):
        return None
    layer = layer_time(job, gpu, layout, overlaps.tp, constants, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer, constants)


def least_step_s(
    job: Job, layer: LayerTime, micro_batches: int, pp: int, vp: int, recomputed: float, defers: bool
) -> float:
    """Bounds `step_s` from below, cheaply: even stages and their bubble, with a `recomputed` share of layers."""
    stage = job.model.layers * (layer.whole + recomputed * layer.forward) / pp
    slowest = stage + layer.output_layer / pp
    bubble = (pp - 1) * stage / vp
    if defers:
        bubble = _bubble_left(bubble, micro_batches, layer)
    return (micro_batches * slowest + bubble) * (1 + _straggling(job, FITTED))


def step_from_layer(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, layer: LayerTime, constants: Constants = FITTED
) -> StepTime:
    """Estimates a step from one layer's time, which many layouts of a search share."""
    pp, vp, count = layout.pp, layout.vp, max(1, layout.micro_batches(job))

    def layers_s(stage: Stage) -> float:
        return stage.layers * layer.whole + recomputed_layers(stage, layout) * layer.forward

    def output_s(stage: Stage) -> float:
        return layer.output_layer if stage.last else 0

    stages = distinct_stages(job, layout)
    slowest = max(stages, key=lambda stage: layers_s(stage) + output_s(stage))
    layers, again = count * slowest.layers, count * recomputed_layers(slowest, layout)
    compute = layers * layer.compute + again * layer.forward_compute + count * output_s(slowest)
    total = {name: layers * kind.total + again * kind.forward_total for name, kind in layer.traffic.items()}
    exposed = {name: layers * kind.exposed + again * kind.forward_exposed for name, kind in layer.traffic.items()}
    memory_rate = sustained_rates(job, gpu, constants).memory
    if layout.fsdp:
        compute += count * _fsdp_copy_bytes(job, gpu, layout, slowest) / memory_rate

    bubble = (pp - 1) * max(map(layers_s, stages)) / vp
    if slowest.last:
        bubble = _bubble_left(bubble, min(overlaps.deferred_micro_batches, count), layer)

    first = trained_part(job, layout, stages[0])
    forward = first.layers * layer.forward + output_s(first) / 3
    passes = forward, layers_s(first) + output_s(first) - forward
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
    stragglers = alone * _straggling(job, constants) * (constants.fsdp_straggling if layout.fsdp else 1)
    step = alone + stragglers
    tokens = job.global_batch_size * job.seq_length / (step * layout.gpus)
    peak = peak_tflops(job, gpu) or gpu.bf16_tflops or 1
    mfu = tokens * model_flops_per_token(job.model, job.seq_length) / (peak * 1e12)
    return StepTime(compute, bubble, total, exposed, launch, offload, optimizer, stragglers, step, tokens, mfu)


def _bubble_left(bubble_s: float, deferred: int, layer: LayerTime) -> float:
    """Takes off what deferred weight gradients fill: the flush, which is the backward share of the bubble."""
    return bubble_s - min(deferred * layer.output_weight_gradient, bubble_s * 2 / 3)


def _straggling(job: Job, constants: Constants) -> float:
    return constants.straggling * log2(job.gpus)


def _pipeline_s(
    job: Job, gpu: Gpu, layout: Layout, overlap: bool, passes_s: tuple[float, float], drag: float
) -> tuple[float, float]:
    """Returns the total and the exposed time of the sends between stages."""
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
    blocking = 0 if job.config.overlap_p2p_comm_warmup_flush else chunks_in_flight(job, count, pp, vp, pp - 1) - 1
    hidden = sum(send - left_exposed(send, pass_s / vp, drag) for pass_s in passes_s)
    return total, total - (count * vp - blocking) * hidden


def _fsdp_copy_bytes(job: Job, gpu: Gpu, layout: Layout, stage: Stage) -> float:
    """Counts what a micro-batch copies. FSDP has no fused accumulation, so gradients are copied to their bucket."""
    transposes = job.fp8 and not gpu.blackwell_or_newer and not layout.keep_fp8_transpose_cache
    held = stage.dense + stage.experts + stage.embeddings
    return held * (value_bytes(job) + (2 if transposes else 0))


def _optimizer_bytes(job: Job, layout: Layout, stage: Stage) -> float:
    held = stage.dense + stage.experts + stage.embeddings
    shard = (stage.dense + stage.embeddings) / layout.replicas + stage.experts / expert_replicas(layout)
    if layout.fsdp:
        return shard * OPTIMIZER_BYTES
    # The whole gradient buffer is zeroed, and FP8 weights are cast or transposed once a step.
    cast = 3 if job.fp8 else 0
    return (shard if job.distributed_optimizer else held) * OPTIMIZER_BYTES + held * (gradient_bytes(job) + cast)
