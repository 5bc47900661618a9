"""Reads a model's shape off Megatron's config."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.records.model import Model


def shape_of(config: Any, vocab: int, is_standard_transformer: bool, layers_alike: bool) -> Model:
    """With `layers_alike`, the layer spec gives every layer experts, whatever `moe_layer_freq` says."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    plain = Model(
        layers=config.num_layers,
        hidden=hidden,
        heads=heads,
        kv_heads=get(config, "num_query_groups", heads),
        ffn=get(config, "ffn_hidden_size", 4 * hidden),
        vocab=vocab,
        gated_mlp=get(config, "gated_linear_unit", False),
        tied_embeddings=get(config, "share_embeddings_and_output_weights", False),
        head_dim=get(config, "kv_channels", hidden // max(heads, 1)),
        is_standard_transformer=is_standard_transformer,
        prediction_layers=get(config, "mtp_num_layers", 0),
    )
    return _with_window(_with_latent_attention(_with_experts(plain, config, layers_alike), config), config)


def _with_experts(model: Model, config: Any, layers_alike: bool) -> Model:
    if not (experts := get(config, "num_moe_experts")):
        return model
    pattern = 1 if layers_alike else get(config, "moe_layer_freq", 1)
    if isinstance(pattern, int):
        pattern = [layer % max(pattern, 1) == 0 for layer in range(model.layers)]
    dense = [not has_experts for has_experts in pattern[: model.layers]]
    return replace(
        model,
        experts=experts,
        experts_per_token=get(config, "moe_router_topk", 0),
        ffn=get(config, "moe_ffn_hidden_size", model.ffn),
        shared_ffn=get(config, "moe_shared_expert_intermediate_size", 0),
        dense_layers=sum(dense),
        leading_dense_layers=sum(takewhile(bool, dense)),
        dense_ffn=model.ffn if any(dense) else 0,
    )


def _with_latent_attention(model: Model, config: Any) -> Model:
    if not get(config, "multi_latent_attention"):
        return model
    return replace(
        model,
        kv_heads=model.heads,
        head_dim=get(config, "qk_head_dim", model.head_dim),
        kv_rank=get(config, "kv_lora_rank", 0),
        q_rank=get(config, "q_lora_rank", 0),
        rope_dim=get(config, "qk_pos_emb_head_dim", 0),
        value_dim=get(config, "v_head_dim", 0),
    )


def _with_window(model: Model, config: Any) -> Model:
    window, pattern = get(config, "window_size"), get(config, "window_attn_skip_freq")
    if not isinstance(window, list | tuple) or window[0] < 0:
        return model
    if isinstance(pattern, list):
        windowed = sum(map(bool, pattern[: model.layers]))
    else:  # every so-manieth layer sees the whole sequence
        windowed = model.layers - (model.layers // pattern if pattern else 0)
    return replace(model, window=window[0], windowed_layers=windowed)
