"""What the forward pass keeps for the backward pass, in bytes on one rank."""

from nemo_overlap.plan.estimate.stages import Stage, embedding_parameters, recomputed_layers, value_bytes
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

_IN_TRANSIT = 6  # hidden states that an interleaved stage has received early, or is still sending


def hidden_state_bytes(job: Job, layout: Layout) -> float:
    """Returns the bytes of one micro-batch between two layers."""
    shards = layout.tp if layout.sequence_parallel else 1
    return layout.tokens_per_micro_batch(job) * job.model.hidden * value_bytes(job) / shards


def attention_scores(job: Job, layout: Layout) -> float:
    """Returns the number of elements in one layer's score matrices.

    Only Megatron's local attention, which has no CP, writes them out.
    """
    if job.te_layers or layout.cp > 1:
        return 0
    return layout.tokens_per_micro_batch(job) * job.seq_length * job.model.heads / layout.tp


def layer_bytes(job: Job, layout: Layout, context: ContextParallelPlan | None = None) -> float:
    """Returns the bytes that one micro-batch keeps in one layer that is neither recomputed nor offloaded."""
    model, value = job.model, value_bytes(job)
    matmul_input = 1 if job.fp8 else value
    query, key_value = model.heads * model.head_dim, 2 * model.kv_heads * model.head_dim
    # Widths that TP splits. Attention keeps its output, which is the projection's input too unless that is cast.
    split = (2 * query + key_value) * value
    if job.fp8:
        split += query
    if job.config.qk_layernorm:  # the inputs of the two norms
        split += (query + key_value // 2) * value
    if layout.cp > 1:
        context = context or ContextParallelPlan(layout.cp)
        if context.ulysses > 1:  # the output in its other order
            split += query * value
        if context.ring > 1:  # the ring's own copy of keys and values
            split += key_value * value
    mlp = model.ffn * ((1 + model.gated_mlp) * value + matmul_input)
    if model.gated_mlp and job.config.bias_activation_fusion is False:  # both factors of the gate's product
        mlp += 2 * model.ffn * value
    # Widths that only sequence parallelism splits: the input and the output of two norms.
    whole = 2 * (value + matmul_input)
    if model.experts:
        split += model.experts_per_token * (mlp + model.hidden * matmul_input * layout.etp)
        whole += value - matmul_input  # the router never reads its input in FP8
    else:
        split += mlp
    kept = layout.tokens_per_micro_batch(job) * split / layout.tp + hidden_state_bytes(job, layout) * whole / value
    kept += _dropout_mask_bytes(job, layout)
    if layout.recompute == "selective":
        return kept
    return kept + attention_scores(job, layout) * (2 * value + 1)  # softmax, dropout and its mask


def _dropout_mask_bytes(job: Job, layout: Layout) -> float:
    """Returns the bytes of one layer's dropout masks: one for each element, after the attention and after the MLP."""
    return 2 * hidden_state_bytes(job, layout) / value_bytes(job) if job.config.hidden_dropout else 0


def _left_by_offload_bytes(job: Job, layout: Layout) -> float:
    """Returns the bytes that an offloaded layer leaves on the GPU.

    Only what Transformer Engine and Megatron's dense SwiGLU save is marked for the host.
    """
    model = job.model
    marked = model.gated_mlp and not model.experts
    width = 0 if marked else model.ffn * (1 + model.gated_mlp) * max(model.experts_per_token, 1)
    activation_input = layout.tokens_per_micro_batch(job) * width * value_bytes(job) / layout.tp
    return activation_input + _dropout_mask_bytes(job, layout)


def chunks_in_flight(job: Job, micro_batches: int, pp: int, vp: int, rank: int) -> int:
    """Returns how many forward passes of a chunk Megatron's schedule runs on a stage before its first backward pass."""
    later_stages = pp - rank - 1
    if pp == 1 or vp == 1:
        return min(later_stages + 1, micro_batches)
    group = job.config.microbatch_group_size_per_vp_stage or pp
    return min(2 * later_stages + (vp - 1) * group + 1, micro_batches * vp)


def mlp_gradient_bytes(job: Job, layout: Layout) -> float:
    model = job.model
    width = model.ffn * (1 + model.gated_mlp) * max(model.experts_per_token, 1)
    return layout.tokens_per_micro_batch(job) * value_bytes(job) * (width / layout.tp + model.hidden)


def stage_bytes(job: Job, layout: Layout, stage: Stage, layer: float) -> float:
    """Returns the bytes of activations at the stage's peak. `layer` is what `layer_bytes` returns."""
    hidden_state = hidden_state_bytes(job, layout)
    recomputed, offloaded = recomputed_layers(stage, layout), min(layout.offload_layers, stage.layers)
    whole_layers = stage.layers - recomputed - offloaded
    remains = recomputed * hidden_state + offloaded * _left_by_offload_bytes(job, layout)
    if layout.cuda_graphs and layout.pp > 1:  # each layer's graph has buffers of its own for its input and output
        remains += 2 * stage.layers * hidden_state
    chunk = (whole_layers * layer + remains) / layout.vp
    # The backward pass needs room before it frees any: for the MLP's gradients, or for the embedding's.
    working = mlp_gradient_bytes(job, layout)
    # The layer that is being fetched or rebuilt. The first layers are recomputed, so any other is freed before.
    if offloaded or (recomputed and not whole_layers):
        working += layer
    if layout.interleaved:
        working += _IN_TRANSIT * hidden_state
    if stage.rank == 0:
        working = max(working, embedding_parameters(job, layout) * value_bytes(job) - chunk)
    in_flight = chunks_in_flight(job, max(1, layout.micro_batches(job)), layout.pp, layout.vp, stage.rank)
    return chunk * in_flight + working
