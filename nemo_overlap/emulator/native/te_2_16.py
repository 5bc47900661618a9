"""The native functions that Transformer Engine 2.16 calls otherwise than 2.9 does, in terms of 2.9's stand-ins.

Only preflight uses this release, for Megatron-Bridge, and it computes nothing. So the Triton kernels, which only fill
what their callers allocate, need no entry although their arguments have moved.
"""

from typing import Any

from nemo_overlap.emulator.device import require
from nemo_overlap.emulator.native import attention, optimizer, quantized, rotary, router

__all__ = [
    "fused_attn_bwd",
    "fused_attn_fwd",
    "fused_rope_backward",
    "fused_score_for_moe_aux_loss_bwd",
    "fused_topk_with_score_function_bwd",
    "multi_tensor_scale_tensor",
    "split_quantize",
]


def fused_attn_fwd(*args: Any) -> list[Any]:
    """Leaves out the formats of the output and of the scales, and where the mask's diagonal lies."""
    return attention.fused_attn_fwd(*_without(args, 7, 8, 13))


def fused_attn_bwd(*args: Any) -> list[Any]:
    """Leaves out five formats and the diagonal, and gives no type for the gradients."""
    older = _without(args, 6, 7, 8, 9, 10, 15)
    older.insert(19, None)
    return attention.fused_attn_bwd(*older)


def fused_rope_backward(gradient: Any, angles: Any, starts: Any, *others: Any) -> Any:
    return rotary.fused_rope_backward(gradient, angles, *others)


def fused_topk_with_score_function_bwd(
    tokens: int, experts: int, routing_map: Any, scores: Any, grad_probs: Any, grad_logits: Any, *others: Any
) -> None:
    result = router.fused_topk_with_score_function_bwd(tokens, experts, routing_map, scores, grad_probs, *others)
    _require_room(grad_logits, result)


def fused_score_for_moe_aux_loss_bwd(*, grad_logits: Any, **others: Any) -> None:
    _require_room(grad_logits, router.fused_score_for_moe_aux_loss_bwd(**others))


multi_tensor_scale_tensor = optimizer.multi_tensor_scale


def split_quantize(*args: Any, disable_bulk_allocation: bool = False) -> Any:
    return quantized.split_quantize(*args)


def _without(args: tuple[Any, ...], *positions: int) -> list[Any]:
    return [value for position, value in enumerate(args) if position not in positions]


def _require_room(output: Any, result: Any) -> None:
    require(output.shape == result.shape, f"An output of {list(output.shape)} for a result of {list(result.shape)}.")
