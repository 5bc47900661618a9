"""cuDNN's fused attention, which is assumed to take every shape whose heads it has a kernel for."""

from collections.abc import Sequence
from typing import Any

import torch
import transformer_engine_torch as tex

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require
from nemo_overlap.emulator.memory import new, new_like
from nemo_overlap.emulator.native.formats import is_quantized

__all__ = ["fused_attn_bwd", "fused_attn_fwd", "get_fused_attn_backend"]

_LARGEST_HEAD = 256
_HEADS_FIRST = (1, 2, 0, 3)  # from Megatron's [tokens, batch, heads, channels]
_TOKENS_FIRST = (2, 0, 1, 3)


def get_fused_attn_backend(
    training: bool,
    q_dtype: Any,
    kv_dtype: Any,
    layout: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    dropout: float,
    heads: int,
    groups: int,
    q_tokens: int,
    kv_tokens: int,
    qk_channels: int,
    v_channels: int,
    *window_and_later_options: Any,
) -> Any:
    backends = tex.NVTE_Fused_Attn_Backend
    if q_dtype.name.startswith("kFloat8"):
        beyond_the_emulator("attention in FP8")
    usable_heads = all(size % 8 == 0 and size <= _LARGEST_HEAD for size in (qk_channels, v_channels))
    if q_dtype.name in ("kFloat16", "kBFloat16") and usable_heads:
        return backends.NVTE_F16_arbitrary_seqlen
    return backends.NVTE_No_Backend


def fused_attn_fwd(
    q_tokens: int,
    kv_tokens: int,
    training: bool,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window: Sequence[int],
    q_offsets: Any,
    kv_offsets: Any,
    q: Any,
    k: Any,
    v: Any,
    *paging_quantizers_and_randomness: Any,
) -> list[Any]:
    """Returns the output, the log-sum-exp of the scores, and the state of dropout's generator."""
    batch = _check(layout, q, k, v, q_tokens, kv_tokens)
    out = new((*q.shape[:-1], v.shape[-1]), q.dtype)
    log_sum = new((batch, q.shape[-2], q_tokens, 1), torch.float32)
    if DEVICE.computes:
        _require_arithmetic(layout, bias_type, mask_type, softmax_type, dropout if training else 0)
        queries, keys, values = _by_query_head(q, k, v)
        scores = _scores(queries, keys, scale, mask_type, window)
        log_sum.copy_(scores.logsumexp(-1, keepdim=True))
        out.copy_(((scores - log_sum).exp() @ values).permute(_TOKENS_FIRST))
    return [out, log_sum, new([2], torch.int64)]


def fused_attn_bwd(
    q_tokens: int,
    kv_tokens: int,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window: Sequence[int],
    deterministic: bool,
    q_offsets: Any,
    kv_offsets: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    out_gradient: Any,
    dtype: Any,
    gradient_dtype: Any,
    saved: list[Any],
    *padding_and_quantizers: Any,
) -> list[Any]:
    """Returns the gradients of the queries, keys and values.

    Under context parallelism `out` and the saved log-sum-exp are those of all blocks, and this is one block's share.
    """
    _check(layout, q, k, v, q_tokens, kv_tokens)
    require(out.numel() == out_gradient.numel(), f"A gradient {list(out_gradient.shape)} for {list(out.shape)}.")
    gradients = [new_like(tensor) for tensor in (q, k, v)]
    if DEVICE.computes:
        _require_arithmetic(layout, bias_type, mask_type, softmax_type, dropout)
        queries, keys, values = _by_query_head(q, k, v)
        out, upstream = (t.reshape(*q.shape[:-1], -1).permute(_HEADS_FIRST).float() for t in (out, out_gradient))
        weights = (_scores(queries, keys, scale, mask_type, window) - saved[0]).exp()
        score_gradient = scale * weights * (upstream @ values.mT - (upstream * out).sum(-1, keepdim=True))
        shares = (score_gradient @ keys, score_gradient.mT @ queries, weights.mT @ upstream)
        for gradient, share in zip(gradients, shares, strict=True):
            gradient.copy_(share.unflatten(1, (gradient.shape[2], -1)).sum(2).permute(_TOKENS_FIRST))
    return [*gradients, None, None]


def _check(layout: Any, q: Any, k: Any, v: Any, q_tokens: int, kv_tokens: int) -> int:
    """Checks the types and shapes, and returns the batch size."""
    if is_quantized(q) or not layout.name.startswith(("NVTE_SB", "NVTE_BS")):
        beyond_the_emulator("attention in FP8, or on packed or paged sequences")
    tokens, batch = (0, 1) if layout.name.startswith("NVTE_SB") else (1, 0)
    shapes = f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)}"
    require(q.dtype == k.dtype == v.dtype, f"Attention on {q.dtype} queries, {k.dtype} keys and {v.dtype} values.")
    require(q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1], f"Attention on {shapes}.")
    require(q.shape[-2] % k.shape[-2] == 0, f"The groups do not divide the heads of {shapes}.")
    require((q.shape[tokens], k.shape[tokens]) == (q_tokens, kv_tokens), f"Not {q_tokens} x {kv_tokens}: {shapes}.")
    DEVICE.matmuls += 1
    size: int = q.shape[batch]
    return size


def _require_arithmetic(layout: Any, bias_type: Any, mask_type: Any, softmax_type: Any, dropout: float) -> None:
    plain = (bias_type.name, softmax_type.name) == ("NVTE_NO_BIAS", "NVTE_VANILLA_SOFTMAX")
    if dropout or not plain or "PADDING" in mask_type.name or not layout.name.startswith("NVTE_SB"):
        beyond_the_emulator("the arithmetic of attention with dropout, a bias, padding or the batch first")


def _by_query_head(q: Any, k: Any, v: Any) -> list[Any]:
    """Returns all three in fp32 and heads first, with keys and values repeated for each head of their group."""
    return [t.float().repeat_interleave(q.shape[2] // t.shape[2], dim=2).permute(_HEADS_FIRST) for t in (q, k, v)]


def _scores(queries: Any, keys: Any, scale: float, mask_type: Any, window: Sequence[int]) -> Any:
    scores = scale * queries @ keys.mT
    rows, columns = scores.shape[-2:]
    shift = columns - rows if "BOTTOM_RIGHT" in mask_type.name else 0
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - shift
    hidden = ahead > 0 if "CAUSAL" in mask_type.name else torch.zeros_like(ahead, dtype=torch.bool)
    if window[0] >= 0:
        hidden |= ahead < -window[0]
    if window[1] > 0:
        hidden |= ahead > window[1]
    return scores.masked_fill(hidden, -torch.inf)
