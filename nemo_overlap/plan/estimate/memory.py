"""Peak memory of the worst rank."""

from math import inf

from nemo_overlap.plan.estimate.activations import LayerBytes, hidden_state_bytes, layer_bytes, stage_bytes
from nemo_overlap.plan.estimate.margin import spare_gib
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.stages import (
    Stage,
    distinct_stages,
    embedding_parameters,
    gathered_weight_bytes,
    gradient_bytes,
    layer_parameters,
    quantised_bytes,
    shard_parameters,
    stage_at,
    trained_part,
    value_bytes,
)
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.estimate import CONTEXT_GIB, FRAGMENTATION, Memory
from nemo_overlap.plan.records.hardware import CPU, Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

GIB = 2**30
HOST_GIB = 200  # assumed free for each GPU's offloaded activations
_NARROW_BYTES = {"torch.bfloat16": 2, "torch.float16": 2, "torch.uint8": 1}


def can_estimate(job: Job, gpu: Gpu) -> bool:
    return job.is_modelled and gpu is not CPU


def fits(memory: Memory, gpu: Gpu) -> bool:
    return not gpu.memory_gib or memory.with_head_room_gib <= gpu.memory_gib  # a rehearsal's CPU states no limit


def keeps_margin(job: Job, gpu: Gpu, memory: Memory) -> bool:
    """Tells whether the peak fits, and leaves the job's margin too."""
    return not gpu.memory_gib or memory.with_head_room_gib + spare_gib(job, gpu) <= gpu.memory_gib


def host_holds_offload(job: Job, layout: Layout) -> bool:
    return layout.offload_layers * layer_bytes(job, layout) <= HOST_GIB * GIB


def holds_one_layer(job: Job, gpu: Gpu, layout: Layout) -> bool:
    """Tells whether one layer's activations fit, which no recompute, offload or pipeline can do without."""
    if not (gpu.memory_gib and job.te_layers):  # selective recompute makes the other layers smaller
        return True
    return layer_bytes(job, layout, ContextParallelPlan(1)) <= gpu.memory_gib * GIB


def room_for_layers(
    job: Job, gpu: Gpu, layout: Layout, pp: int, stage_layers: float, context: ContextParallelPlan | None
) -> float:
    """Gives a cheap upper bound on the layers' worth of activations that fit on one of `pp` stages, without FSDP."""
    model = job.model
    if not gpu.memory_gib or model.dense_layers or job.adapters or _narrow_moments(job):  # these hold less
        return inf
    held = sum(layer_parameters(job, layout)) * (gathered_weight_bytes(job) + gradient_bytes(job))
    moments = 8 * (model.attention_parameters + model.mlp_parameters * max(model.experts, 1)) * pp / job.gpus
    usable_gib = (gpu.memory_gib - spare_gib(job, gpu) - CONTEXT_GIB) / (1 + FRAGMENTATION)
    room = usable_gib * GIB - stage_layers * (held + moments)
    return room / layer_bytes(job, layout, context)


def estimate_memory(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps) -> Memory:
    """Estimates the peak of the fullest stage."""
    return _fullest(job, gpu, layout, overlaps, distinct_stages(job, layout))


def estimate_stage_memory(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, stage: int) -> Memory:
    return _fullest(job, gpu, layout, overlaps, [stage_at(job, layout, stage)])


def _fullest(job: Job, gpu: Gpu, layout: Layout, overlaps: Overlaps, stages: list[Stage]) -> Memory:
    userbuffers = userbuffer_bytes(job, layout) if overlaps.tp else 0
    (deferred, logits), sizes = _logit_bytes(job, layout, overlaps), LayerBytes.of(job, layout, overlaps.context)
    if layout.fsdp:  # they are freed before the first layer needs room for its gradients, which is counted too
        layer_gradients = sum(layer_parameters(job, layout)) * gradient_bytes(job) + sizes.mlp_gradients
        logits = max(0, logits - layer_gradients)

    def parts(stage: Stage) -> tuple[float, ...]:
        weights, gradients, optimizer = _state_bytes(job, gpu, layout, stage)
        own_logits = deferred + logits if stage.last else 0
        activations = stage_bytes(job, layout, stage, sizes, overlaps.ep, logits if stage.last else 0)
        # Between two steps, a save makes fp32 copies of the moments that are kept in fewer bits.
        copies = 4 * len(_narrow_moments(job)) * _optimized(job, layout, stage) if job.writes_checkpoints else 0
        if copies > activations + own_logits:
            return weights, gradients, optimizer + copies, 0, 0, userbuffers
        return weights, gradients, optimizer, activations, own_logits, userbuffers

    return Memory(*[part / GIB for part in max(map(parts, stages), key=sum)])


def _narrow_moments(job: Job) -> list[int]:
    """Lists the bytes of each of Adam's two moments that is not in fp32."""
    dtypes = (job.config.exp_avg_dtype, job.config.exp_avg_sq_dtype)
    return [_NARROW_BYTES[dtype] for dtype in dtypes if dtype in _NARROW_BYTES]


def _optimized(job: Job, layout: Layout, stage: Stage) -> float:
    """Counts the parameters for which this rank holds the optimizer's state."""
    trained = trained_part(job, layout, stage)
    if job.distributed_optimizer:
        return shard_parameters(layout, trained)
    return trained.dense + trained.experts + trained.embeddings


def _state_bytes(job: Job, gpu: Gpu, layout: Layout, stage: Stage) -> tuple[float, float, float]:
    """Returns the bytes of weights, gradients and optimizer state."""
    value, gradient, gathered = value_bytes(job), gradient_bytes(job), gathered_weight_bytes(job)
    linear, layer = stage.dense + stage.experts, sum(layer_parameters(job, layout))
    trained = trained_part(job, layout, stage)
    copies = _quantised_copy_bytes(job, gpu)
    if layout.fsdp:
        shard = shard_parameters(layout, stage)
        # Three layers are whole at a time, and so are the embeddings, which are outside any FSDP unit. FSDP frees
        # no copy that Transformer Engine has quantised from a 16-bit weight.
        cached = linear if layout.keep_fp8_transpose_cache or gathered == value else layer
        weights = (shard + 3 * layer) * gathered + stage.embeddings * value + cached * copies
        return weights, (shard + layer + embedding_parameters(job, layout)) * gradient, shard * 12
    weights = linear * (gathered + copies) + stage.embeddings * value
    # Autograd is handed a stand-in gradient for each shape of weight, beside the buffer that holds the real ones.
    stand_ins = layer - layer_parameters(job, layout)[1] * (1 - layout.ep / max(job.model.experts, 1))
    if stage.dense_layers:
        stand_ins += job.all_dense.model.mlp_parameters / layout.tp
    if stage.last:
        stand_ins += embedding_parameters(job, layout)
    gradients = (trained.dense + trained.experts + trained.embeddings) * gradient
    gradients += 0 if job.adapters else stand_ins * value
    precision_aware = job.config.use_precision_aware_optimizer is not False
    remainders = precision_aware and job.precision == "bf16" and job.distributed_optimizer
    master = 0 if job.precision == "fp32" else 2 if remainders else 4
    moments = 8 - sum(4 - size for size in _narrow_moments(job))
    return weights, gradients, _optimized(job, layout, stage) * (moments + master)


def _quantised_copy_bytes(job: Job, gpu: Gpu) -> float:
    """Returns the bytes that quantising adds for each weight, beside the form in which it is gathered."""
    if job.precision == "mxfp8":
        return 2 * (1 + 1 / 32)  # by rows and by columns, each with its scales
    if job.precision in ("fp8_block", "nvfp4") or not job.fp8:
        return 2 * quantised_bytes(job)
    quantised = 0 if gathered_weight_bytes(job) == 1 else 1
    transposed = 0 if 10 <= gpu.capability[0] < 12 else 1  # only the data-centre Blackwells read either layout
    return quantised + transposed


def _uses_te_cross_entropy(job: Job) -> bool:
    if not job.te_layers or job.deterministic or job.config.cross_entropy_loss_fusion is False:
        return False
    if job.config.cross_entropy_fusion_impl is None:  # our recipes take it for benchmarks only
        return job.synthetic_data or not job.recipe
    return job.config.cross_entropy_fusion_impl == "te"


def _logit_bytes(job: Job, layout: Layout, overlaps: Overlaps) -> tuple[float, float]:
    """Returns the bytes that deferral holds until the step ends, and those of the micro-batch that is running."""
    logits = layout.tokens_per_micro_batch(job) * job.model.vocab / layout.tp
    # TE's cross-entropy writes the gradient over the logits; Megatron's own works on an fp32 copy.
    copy = 0 if _uses_te_cross_entropy(job) else 4 * logits
    if copy and job.precision == "fp16":  # its gradient comes in bf16, and is cast
        copy += 2 * logits
    micro_batches, hidden_state = layout.micro_batches(job), hidden_state_bytes(job, layout)
    deferred = min(overlaps.deferred_micro_batches, micro_batches)
    # A deferred input keeps its autograd graph, and with it the chunk's input and that one's gradient.
    held = deferred * (logits * value_bytes(job) + 3 * hidden_state)
    running = logits * value_bytes(job) + hidden_state if deferred < max(1, micro_batches) else 0
    return held, (running + copy) * (1 + job.model.prediction_layers)


def userbuffer_bytes(job: Job, layout: Layout) -> float:
    """Sizes TE 2.7's twelve buffers. In FP8, the eight for all-gathers take one byte an element."""
    return layout.tokens_per_micro_batch(job) * job.model.hidden * (16 if job.fp8 else 24)
