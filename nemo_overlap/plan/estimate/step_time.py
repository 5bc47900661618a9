"""The time of one training step, and where it goes."""

from math import log2

from nemo_overlap.plan.estimate.activations import chunks_in_flight, group_size, layer_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.data_parallel import data_parallel_s
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.flops import model_flops_per_token, peak_tflops
from nemo_overlap.plan.estimate.kernels import sustained_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.links import group, host_rate, left_exposed
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.replay import Pipeline, least_pipeline_s, pipeline_s
from nemo_overlap.plan.estimate.stages import (
    Stage,
    chunk_layers,
    distinct_stages,
    gradient_bytes,
    recomputed_layers,
    shard_parameters,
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


_WITHOUT_RUNS = ("fp8_block", "nvfp4")  # no run on NeMo 2's software is published in these


def has_step_estimate(job: Job, gpu: Gpu) -> bool:
    """That takes a standard model, a quoted peak for the precision, and published runs in that precision."""
    rated = peak_tflops(job, gpu) and gpu.memory_gb_per_s
    return bool(rated) and job.is_modelled and job.precision not in _WITHOUT_RUNS


def estimate_step(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, constants: Constants = FITTED
) -> StepTime | None:
    if not has_step_estimate(job, gpu):
        return None
    layer = layer_time(job, gpu, layout, overlaps.tp, constants, overlaps.context)
    return step_from_layer(job, gpu, layout, overlaps, layer, constants)


def step_from_layer(
    job: Job,
    gpu: Gpu,
    layout: Layout,
    overlaps: Overlaps,
    layer: LayerTime,
    constants: Constants = FITTED,
    *,
    at_best: bool = False,
) -> StepTime:
    """Estimates a step from one layer's time, which many layouts of a search share.

    With `at_best` it replays no schedule, and gives a lower bound for any part of the deferral and the expert overlap.
    """
    count = max(1, layout.micro_batches(job))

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

    bubble = 0.0
    if layout.pp > 1:
        timed, deferred = least_pipeline_s if at_best else pipeline_s, min(overlaps.deferred_micro_batches, count)
        bubble = timed(_pipeline(job, layout, layer), deferred, layer.output_weight_gradient)
        bubble = max(0.0, bubble - count * (layers_s(slowest) + output_s(slowest)))
    if overlaps.ep:
        hidden = passes_beside_another(job, layout) / (count * layout.vp) * layer.hidden_by_ep_overlap
        gained = layers * (hidden - layer.lost_to_ep_overlap)
        exposed["ep"] -= max(0.0, gained) if at_best else gained

    first = trained_part(job, layout, stages[0])
    forward = first.layers * layer.forward + output_s(first) / 3
    passes = forward, layers_s(first) + output_s(first) - forward
    total["pp"], exposed["pp"] = _sends_s(job, gpu, layout, overlaps, passes, constants.drag)
    drag = constants.drag * (LIGHT_DRAG if layout.buffer_registration else 1)
    total["dp"], exposed["dp"] = data_parallel_s(job, gpu, layout, overlaps, first, passes, drag)

    offload = 0.0
    if layout.offload_layers:
        transfer = layout.offload_layers * layer_bytes(job, layout, overlaps.context) / host_rate(gpu)
        offload = count * sum(left_exposed(transfer, pass_s, constants.drag * LIGHT_DRAG) for pass_s in passes)

    launch = (layers + again / 2) * layer.launch
    optimizer = _optimizer_bytes(job, layout, first) / memory_rate + STEP_OVERHEAD_S
    alone = compute + bubble + sum(exposed.values()) + launch + offload + optimizer
    stragglers = alone * straggling(job, constants) * (constants.fsdp_straggling if layout.fsdp else 1)
    step = alone + stragglers
    tokens = job.global_batch_size * job.seq_length / (step * layout.gpus)
    peak = peak_tflops(job, gpu) or gpu.bf16_tflops or 1
    mfu = tokens * model_flops_per_token(job.model, job.seq_length) / (peak * 1e12)
    return StepTime(compute, bubble, total, exposed, launch, offload, optimizer, stragglers, step, tokens, mfu)


def _pipeline(job: Job, layout: Layout, layer: LayerTime) -> Pipeline:
    *chunks, last = chunk_layers(job, layout)
    chunks.append(last + job.model.prediction_layers)
    ahead, back, again = layer.forward, layer.backward, layout.recompute_layers
    forward = [layers * ahead for layers in chunks]
    backward = [layers * back + min(layers, again) * ahead for layers in chunks]
    forward[-1] += layer.output_layer / 3
    backward[-1] += layer.output_layer * 2 / 3
    count, size = max(1, layout.micro_batches(job)), group_size(job, layout.pp, layout.vp)
    return Pipeline(tuple(forward), tuple(backward), layout.pp, count, size)


def passes_beside_another(job: Job, layout: Layout) -> int:
    """Counts the forward passes that expert overlap runs beside a backward pass, on the middle stage."""
    count = layout.micro_batches(job)
    if layout.pp == 1:
        return count - 1
    return count * layout.vp - chunks_in_flight(job, count, layout.pp, layout.vp, layout.pp // 2)


def straggling(job: Job, constants: Constants) -> float:
    return constants.straggling * log2(job.gpus)


def exposed_sends_s(job: Job, gpu: Gpu, layout: Layout) -> float:
    """Times the sends of the warm-up and the flush, which is the most that overlapping those can gain."""
    return 2 * _send_s(job, gpu, layout) * _passes_before_overlap(job, layout)


def _send_s(job: Job, gpu: Gpu, layout: Layout) -> float:
    share = layout.tokens_per_micro_batch(job) * job.model.hidden * value_bytes(job) / layout.tp
    return group(job, gpu, layout.pp, max(1, layout.gpus // layout.pp)).send_s(share)


def _passes_before_overlap(job: Job, layout: Layout) -> int:
    return chunks_in_flight(job, max(1, layout.micro_batches(job)), layout.pp, layout.vp, layout.pp - 1) - 1


def _sends_s(
    job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, passes_s: tuple[float, float], drag: float
) -> tuple[float, float]:
    """Returns the total and the exposed time of the sends between stages."""
    pp, vp = layout.pp, layout.vp
    if pp == 1:
        return 0, 0
    send, count = _send_s(job, gpu, layout), max(1, layout.micro_batches(job))
    total = 2 * send * (count * vp + pp - 1)
    if not overlaps.p2p:
        return total, total
    # Unless asked, Megatron overlaps only the steady phase: the sends of the warm-up and of the flush block.
    blocking = 0 if overlaps.warmup_flush else _passes_before_overlap(job, layout)
    hidden = sum(send - left_exposed(send, pass_s / vp, drag) for pass_s in passes_s)
    return total, total - (count * vp - blocking) * hidden


def _fsdp_copy_bytes(job: Job, gpu: Gpu, layout: Layout, stage: Stage) -> float:
    """Counts what a micro-batch copies. FSDP has no fused accumulation, so gradients are copied to their bucket."""
    transposes = job.fp8 and not gpu.blackwell_or_newer and not layout.keep_fp8_transpose_cache
    held = stage.dense + stage.experts + stage.embeddings
    return held * (value_bytes(job) + (2 if transposes else 0))


def _optimizer_bytes(job: Job, layout: Layout, stage: Stage) -> float:
    held = stage.dense + stage.experts + stage.embeddings
    shard = shard_parameters(layout, stage)
    if layout.fsdp:
        return shard * OPTIMIZER_BYTES
    # The whole gradient buffer is zeroed, and FP8 weights are cast or transposed once a step.
    cast = 3 if job.quantised else 0
    return (shard if job.distributed_optimizer else held) * OPTIMIZER_BYTES + held * (gradient_bytes(job) + cast)
