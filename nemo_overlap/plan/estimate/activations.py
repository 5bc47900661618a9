"""What the forward pass keeps for the backward pass, in bytes on one rank."""

import functools
from itertools import accumulate
from typing import NamedTuple

from nemo_overlap.plan.estimate.replay import warm_up_passes
from nemo_overlap.plan.estimate.stages import (
    Stage,
    embedding_parameters,
    is_adapted,
    quantised_bytes,
    recomputed_layers,
    recomputes,
    value_bytes,
)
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
    """Returns the bytes that one micro-batch keeps in one layer that is neither recomputed in full nor offloaded."""
    kept = 2 * hidden_state_bytes(job, layout)  # the inputs of the two norms
    kept += _norm_output_bytes(job, layout) + _attention_bytes(job, layout, context) + _dropout_mask_bytes(job, layout)
    if not _recomputes_mlp(job, layout):
        kept += _mlp_block_bytes(job, layout)
    if recomputes(layout, "core_attn"):
        return kept
    return kept + attention_scores(job, layout) * (2 * value_bytes(job) + 1)  # softmax, dropout and its mask


def _input_bytes(job: Job, linear: str) -> float:
    """Sizes an element of a linear layer's input, as it is kept for a weight's gradient. A frozen one keeps none."""
    if job.adapters:
        return value_bytes(job) if is_adapted(job, linear) else 0
    return quantised_bytes(job) or value_bytes(job)


def _norm_output_bytes(job: Job, layout: Layout) -> float:
    model, value = job.model, value_bytes(job)
    # Megatron recomputes only a norm that is a module of its own, and not a part of the next linear layer.
    dropped = recomputes(layout, "layernorm")
    before_attention = 0 if model.kv_rank and dropped else _input_bytes(job, model.attention_linears[0].name)
    if model.kv_rank and job.quantised:  # each of two linear layers casts its own
        before_attention *= 2
    if model.experts:  # the router never reads its input in FP8
        before_mlp: float = 0 if dropped else value
    else:
        before_mlp = 0 if _recomputes_mlp(job, layout) else _input_bytes(job, "linear_fc1")
    # Beside this rank's tokens, an adapter keeps those of all TP ranks.
    gathered = 1 + layout.tp if job.adapters and layout.sequence_parallel else 1
    kept = before_attention * gathered + before_mlp * (1 if model.experts else gathered)
    if job.precision == "nvfp4" and layout.sequence_parallel and not job.adapters:  # gathering it needs both forms
        kept += quantised_bytes(job) * (1 if model.experts else 2)
    return hidden_state_bytes(job, layout) * kept / value


def _attention_bytes(job: Job, layout: Layout, context: ContextParallelPlan | None) -> float:
    model, value = job.model, value_bytes(job)
    # Attention keeps its output, which is the projection's input too unless that is cast.
    split = model.output_width * (value + (0 if job.adapters else quantised_bytes(job)))
    if not (model.kv_rank and recomputes(layout, "mla_up_proj")):
        split += (model.query_width + model.key_value_width) * value
    if model.kv_rank:  # the compressed states, before and after their norms
        split += (model.q_rank + model.kv_rank) * (value + _input_bytes(job, "linear_kv_up_proj"))
    elif job.config.qk_layernorm:  # the inputs of the two norms
        split += (model.query_width + model.key_value_width // 2) * value
    if layout.cp > 1:
        context = context or ContextParallelPlan(layout.cp)
        if context.ulysses > 1:  # the output in its other order
            split += model.output_width * value
        if context.ring > 1:  # the ring's own copy of keys and values
            split += model.key_value_width * value
    return layout.tokens_per_micro_batch(job) * split / layout.tp


def _recomputes_mlp(job: Job, layout: Layout) -> bool:
    return recomputes(layout, "moe" if job.model.experts else "mlp")


def _mlp_block_bytes(job: Job, layout: Layout) -> float:
    """Returns what the MLP keeps, or the experts with the tokens that were sent to them."""
    model, value = job.model, value_bytes(job)
    first, rest = (1 + model.gated_mlp) * value, _input_bytes(job, "linear_fc2")  # for each column of the width
    if model.gated_mlp and job.config.bias_activation_fusion is False:  # both factors of the gate's product
        rest += 2 * value
    if not model.experts:
        return layout.tokens_per_micro_batch(job) * model.ffn * (first + rest) / layout.tp
    weighting = value if job.config.bias_activation_fusion is False else 0  # by the router's score, in its own kernel
    expert = model.ffn * (first + (0 if recomputes(layout, "moe_act") else rest + weighting))
    split = model.experts_per_token * (expert + model.hidden * _input_bytes(job, "linear_fc1") * layout.etp)
    if not recomputes(layout, "shared_experts"):
        split += model.shared_ffn * (first + rest)
    if model.shared_ffn and job.config.moe_shared_expert_overlap and layout.tp > 1:  # it gathers its input itself
        split += model.hidden * layout.tp * _input_bytes(job, "linear_fc1")
    return layout.tokens_per_micro_batch(job) * split / layout.tp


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


def group_size(job: Job, pp: int, vp: int) -> int:
    """Returns the size of the groups in which the schedule runs micro-batches. Only interleaving tells them apart."""
    return (vp > 1 and job.config.microbatch_group_size_per_vp_stage) or pp


def chunks_in_flight(job: Job, micro_batches: int, pp: int, vp: int, rank: int) -> int:
    """Returns how many forward passes of a chunk Megatron's schedule runs on a stage before its first backward pass."""
    ahead = warm_up_passes(pp, vp, group_size(job, pp, vp), rank)
    return min(ahead + 1, micro_batches * vp)


def mlp_gradient_bytes(job: Job, layout: Layout) -> float:
    model = job.model
    width = model.ffn * (1 + model.gated_mlp) * max(model.experts_per_token, 1)
    return layout.tokens_per_micro_batch(job) * value_bytes(job) * (width / layout.tp + model.hidden)


def _passing_bytes(job: Job, layout: Layout) -> float:
    """Returns what one layer holds only while it runs."""
    model, column = job.model, layout.tokens_per_micro_batch(job) * value_bytes(job) / layout.tp
    passing = _mlp_block_bytes(job, layout) if _recomputes_mlp(job, layout) else 0
    if model.experts:  # the routed tokens in each order, on their way back
        return passing + 3 * column * model.experts_per_token * model.hidden * layout.etp
    if is_adapted(job, "linear_fc1"):  # the adapter's output, scaled, and the frozen layer's
        return passing + 2 * column * model.ffn * (1 + model.gated_mlp)
    return passing


def _lone_experts_input_bytes(job: Job, layout: Layout) -> float:
    """Sizes the tokens that expert overlap keeps for a rank's only expert, where that saves a quantised copy too."""
    if not (job.quantised and job.model.experts == layout.ep):
        return 0
    return job.model.experts_per_token * hidden_state_bytes(job, layout)


class LayerBytes(NamedTuple):
    """What one micro-batch takes in one layer, on any stage."""

    hidden_state: float
    kept: float
    kept_if_dense: float  # in a model with experts
    kept_by_ep_overlap: float  # as well
    left_by_offload: float
    mlp_gradients: float
    passing: float

    @classmethod
    def of(cls, job: Job, layout: Layout, context: ContextParallelPlan | None) -> "LayerBytes":
        return cls(
            hidden_state_bytes(job, layout),
            layer_bytes(job, layout, context),
            layer_bytes(job.all_dense, layout, context) if job.model.dense_layers else 0,
            _lone_experts_input_bytes(job, layout),
            _left_by_offload_bytes(job, layout) if layout.offload_layers else 0,
            mlp_gradient_bytes(job, layout),
            _passing_bytes(job, layout),
        )


def stage_bytes(job: Job, layout: Layout, stage: Stage, sizes: LayerBytes, ep_overlap: bool, logits: float) -> float:
    """Returns the bytes of activations at the stage's peak. `logits` are counted apart, and gone while a layer runs."""
    hidden_state, layer = sizes.hidden_state, sizes.kept + ep_overlap * sizes.kept_by_ep_overlap
    if stage.dense_layers:
        layer += (sizes.kept_if_dense - layer) * stage.dense_layers / stage.layers
    recomputed, offloaded = recomputed_layers(stage, layout), min(layout.offload_layers, stage.layers)
    whole_layers = stage.layers - recomputed - offloaded
    remains = recomputed * hidden_state + offloaded * sizes.left_by_offload
    if layout.cuda_graphs and layout.pp > 1:
        # Each layer's graph has buffers of its own for its input and output, and each chunk also for their gradients.
        remains += max(2 * stage.layers, 4 * layout.vp) * hidden_state
    chunk = (whole_layers * layer + remains) / layout.vp
    # The backward pass needs room before it frees any: for the MLP's gradients, or for the embedding's.
    working = sizes.mlp_gradients
    # The layer that is being fetched or rebuilt. The first layers are recomputed, so any other is freed before.
    if offloaded or (recomputed and not whole_layers):
        working += layer
    working += max(0, sizes.passing - logits)
    if layout.interleaved:
        working += _IN_TRANSIT * hidden_state
    if stage.rank == 0 and not job.adapters:
        working = max(working, embedding_parameters(job, layout) * value_bytes(job) - chunk)
    if ep_overlap:  # the next forward pass fills a layer before the backward pass has freed one
        working += layer
    count = max(1, layout.micro_batches(job))
    in_flight = chunks_in_flight(job, count, layout.pp, layout.vp, stage.rank)
    beyond_the_mean = _beyond_the_mean(job, layout, stage, in_flight, layer, logits) if layout.stated_chunks else 0
    return chunk * in_flight + beyond_the_mean + working


def _beyond_the_mean(job: Job, layout: Layout, stage: Stage, in_flight: int, layer: float, logits: float) -> float:
    """Returns the bytes that unequal chunks add to the peak."""
    whole = [max(0, layers - layout.recompute_layers) for layers in layout.stated_chunks[stage.rank :: layout.pp]]
    group, passes = group_size(job, layout.pp, layout.vp), layout.micro_batches(job) * layout.vp
    if in_flight >= passes:
        return 0
    most = most_layers_in_flight(tuple(whole), group, in_flight, passes) * layer
    if stage.last:  # it has logits only while it runs its last chunk, and one pass of that is in flight
        most = max(most - logits, (group * sum(whole[:-1]) + whole[-1]) * layer)
    return most - in_flight * layer * sum(whole) / layout.vp


@functools.lru_cache(maxsize=4096)
def most_layers_in_flight(chunks: tuple[int, ...], group: int, in_flight: int, passes: int) -> int:
    """Counts the layers that one rank holds at its peak.

    Backward passes take the chunks in reverse, so a rank can fill long chunks while it frees only short ones.
    """
    period = group * len(chunks)
    filled, freed = (list(accumulate(each for each in order for _ in range(group))) for order in (chunks, chunks[::-1]))

    def after(count: int, sums: list[int]) -> int:
        periods, rest = divmod(count, period)
        return periods * sums[-1] + (sums[rest - 1] if rest else 0)

    backward_passes = range(min(period, passes - in_flight + 1))
    return max(after(in_flight + done, filled) - after(done, freed) for done in backward_passes)
