"""Causal, grouped-query attention over a sequence that is spread over ranks, as a Megatron `core_attention`."""

import weakref
from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.training.context import groups
from nemo_overlap.training.context.groups import RankGroups
from nemo_overlap.training.context.ring import ring_attention
from nemo_overlap.training.context.route import Route
from nemo_overlap.training.context.ulysses import split_heads, split_sequence

_checked_masks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def unsupported(what: str, way_out: str) -> JobError:
    message = (
        f"nemo_overlap's context-parallel attention cannot run with {what}. {way_out}, or leave attention to "
        "Transformer Engine: use its layers, without a double ring or cp_send_recv_overlap."
    )
    return JobError(error("cp-attention", message))


def attend(query: Any, key: Any, value: Any, own: RankGroups, scale: float | None = None) -> Any:
    """Returns the attention of this rank's queries over the whole sequence.

    All tensors are [tokens, batch, heads, channels], and hold this rank's two chunks of Megatron's balanced split.
    """
    if own.ulysses is not None:
        query, key, value = (split_heads(tensor, own.ulysses) for tensor in (query, key, value))
    output = ring_attention(query, key, value, Route(own), scale)
    return output if own.ulysses is None else split_sequence(output, own.ulysses)


class ContextParallelAttention(torch.nn.Module):
    """Runs `attend` as a layer's core attention. It looks its groups up on each call, since a model outlives them."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        super().__init__()
        dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        if dropout:
            raise unsupported(f"attention_dropout={dropout}", "Set it to 0")
        if config.window_size:
            raise unsupported(f"window_size={config.window_size}", "Remove it")
        if config.softmax_type != "vanilla":
            raise unsupported(f"softmax_type={config.softmax_type!r}", "Use 'vanilla'")
        if config.fp8_dot_product_attention or config.fp8_multi_head_attention:
            raise unsupported("attention in FP8", "Turn off fp8_dot_product_attention and fp8_multi_head_attention")
        if attention_type != "self" or k_channels != v_channels:
            raise unsupported("cross or latent attention", "Use plain self-attention")
        _require_causal(attn_mask_type)
        self.softmax_scale = softmax_scale

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Any = None,
        packed_seq_params: Any = None,
    ) -> Any:
        own = groups.current()
        if attn_mask_type is not None:
            _require_causal(attn_mask_type)
        if attention_bias is not None:
            raise unsupported("an attention bias", "Use rotary or learned position embeddings")
        if packed_seq_params is not None:
            raise unsupported("packed sequences", "Turn packing off")
        if len(query) != len(key) or len(query) % 2:
            shapes = f"{len(query)} queries and {len(key)} keys on a rank"
            raise unsupported(
                shapes, f"Pad sequences to a multiple of 2 x CP = {2 * own.context.size}, with no KV cache"
            )
        if attention_mask is not None:
            _require_causal_tensor(attention_mask, len(query), own)
        return attend(query, key, value, own, self.softmax_scale).flatten(2)


def _require_causal(mask_type: Any) -> None:
    if mask_type != AttnMaskType.causal:
        raise unsupported(f"the mask type {mask_type.name}", "Use the causal mask")


def _require_causal_tensor(mask: Any, tokens: int, own: RankGroups) -> None:
    """Refuses a mask that is not the causal one. Each mask is read only once.

    Megatron's local attention obeys the data's mask, which may also separate documents.
    """
    if _checked_masks.get(id(mask)) is mask:
        return
    size = own.context.size
    keys = torch.arange(tokens * size, device=mask.device)
    queries = keys.view(2 * size, -1)[[own.position, 2 * size - 1 - own.position]].flatten()
    hidden = keys > queries[:, None]
    if mask.shape[-2:] != hidden.shape or (mask.bool() != hidden).any():
        raise unsupported("an attention_mask that is not causal", "Turn off the data's reset_attention_mask")
    _checked_masks[id(mask)] = mask
