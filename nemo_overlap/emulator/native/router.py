"""The fused router: each token's experts and their weights, and the loss that balances the experts' load.

The forward kernels keep the scores of all experts for the backward ones. Every output has the logits' type.
The names of the arguments are those by which Transformer Engine passes them.
"""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, require
from nemo_overlap.emulator.memory import has_values, new, new_like

__all__ = [
    "fused_moe_aux_loss_bwd",
    "fused_moe_aux_loss_fwd",
    "fused_score_for_moe_aux_loss_bwd",
    "fused_score_for_moe_aux_loss_fwd",
    "fused_topk_with_score_function_bwd",
    "fused_topk_with_score_function_fwd",
]

_SCORE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_COUNT_TYPES = (torch.int32, torch.int64, torch.bfloat16, torch.float32)
_EPSILON = 1e-20


def fused_topk_with_score_function_fwd(
    logits: Any,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Any,
) -> tuple[Any, Any, Any]:
    require(expert_bias is None or score_function == "sigmoid", "The fused router takes a bias only with sigmoid.")
    probs, chosen, scores = _outputs(logits, topk, score_function)
    if DEVICE.computes:
        softmax_last = score_function == "softmax" and not use_pre_softmax
        scores.copy_(logits if softmax_last else _scores(logits, score_function))
        ranking = scores.float() if expert_bias is None else scores.float() + expert_bias
        if group_topk and num_groups:
            ranking = _in_best_groups(ranking, topk, num_groups, group_topk)
        chosen.copy_(_best(ranking, topk))
        if softmax_last:
            scores.copy_(logits.float().masked_fill(~chosen, -torch.inf).softmax(-1))
        weights = scores.float() * chosen
        if score_function == "sigmoid" and topk > 1:
            weights /= _total(weights)
        probs.copy_(weights * _factor(scaling_factor))
    return probs, chosen, scores


def fused_topk_with_score_function_bwd(
    num_tokens: int,
    num_experts: int,
    routing_map: Any,
    intermediate_output: Any,
    grad_probs: Any,
    topk: int,
    use_pre_softmax: bool,
    scaling_factor: float | None,
    score_function: str,
) -> Any:
    result = new((num_tokens, num_experts), intermediate_output.dtype)
    if DEVICE.computes:
        scores, gradient = intermediate_output.float(), grad_probs.float() * routing_map * _factor(scaling_factor)
        if score_function == "sigmoid" and topk > 1:
            gradient = _through_normalising(gradient, scores * routing_map) * routing_map
        result.copy_(_through_scores(gradient, scores, score_function))
    return result


def fused_score_for_moe_aux_loss_fwd(logits: Any, topk: int, score_function: str) -> tuple[Any, Any, Any]:
    require(topk > 0, f"The fused router cannot choose {topk} experts.")
    shares, chosen, scores = _outputs(logits, topk, score_function)
    if DEVICE.computes:
        exact = _scores(logits, score_function)
        scores.copy_(exact)
        shares.copy_(exact / _total(exact))
        chosen.copy_(_best(shares, topk))
    return shares, chosen, scores


def fused_score_for_moe_aux_loss_bwd(
    num_tokens: int, num_experts: int, intermediate_output: Any, grad_scores: Any, topk: int, score_function: str
) -> Any:
    result = new((num_tokens, num_experts), intermediate_output.dtype)
    if DEVICE.computes:
        scores, gradient = intermediate_output.float(), grad_scores.float()
        if score_function == "sigmoid":
            gradient = _through_normalising(gradient, scores)
        result.copy_(_through_scores(gradient, scores, score_function))
    return result


def fused_moe_aux_loss_fwd(
    probs: Any,
    tokens_per_expert: Any,
    total_num_tokens: int,
    num_experts: int,
    num_rows: int,
    num_cols: int,
    topk: int,
    coeff: float,
) -> tuple[Any, Any]:
    require(min(topk, total_num_tokens, num_experts) > 0, "The fused balancing loss needs tokens and experts.")
    known_types = probs.dtype in _SCORE_TYPES and tokens_per_expert.dtype in _COUNT_TYPES
    require(known_types, f"The fused balancing loss was given {probs.dtype} and {tokens_per_expert.dtype}.")
    loss, factor = new([], probs.dtype), new([], torch.float32)
    if DEVICE.computes:
        factor.fill_(num_experts * coeff / topk / total_num_tokens**2)
        loss.copy_(factor * (probs.float() * tokens_per_expert).sum())
    return loss, factor


def fused_moe_aux_loss_bwd(
    Const_buf: Any, tokens_per_expert: Any, num_rows: int, num_cols: int, grad_aux_loss: Any
) -> Any:
    result = new((num_rows, num_cols), grad_aux_loss.dtype)
    if DEVICE.computes:
        result.copy_(Const_buf * tokens_per_expert.float() * grad_aux_loss.float())
    return result


def _outputs(logits: Any, topk: int, score_function: str) -> tuple[Any, Any, Any]:
    require(logits.numel(), f"The fused router needs tokens and experts, and was given {list(logits.shape)}.")
    require(logits.dtype in _SCORE_TYPES, f"The fused router does not take logits in {logits.dtype}.")
    require(score_function in ("softmax", "sigmoid"), f"The fused router has no score function {score_function!r}.")
    chosen = new(logits.shape, torch.bool)
    if not DEVICE.computes and has_values(chosen.numel(), chosen.dtype):
        tokens, experts = logits.shape  # the experts take turns, as they do in the stand-in for torch's topk
        chosen.scatter_(1, torch.arange(tokens * topk).view(tokens, topk) % experts, True)
    return new_like(logits), chosen, new_like(logits)


def _scores(logits: Any, score_function: str) -> Any:
    return logits.float().sigmoid() if score_function == "sigmoid" else logits.float().softmax(-1)


def _factor(scaling_factor: float | None) -> float:
    return 1.0 if scaling_factor is None else scaling_factor


def _total(scores: Any) -> Any:
    return scores.sum(-1, keepdim=True) + _EPSILON


def _best(ranking: Any, count: int) -> Any:
    return torch.zeros_like(ranking, dtype=torch.bool).scatter_(1, ranking.topk(count).indices, True)


def _in_best_groups(ranking: Any, topk: int, groups: int, kept: int) -> Any:
    """Rules out the experts of all but `kept` groups. A group is as good as its share of a token's experts."""
    grouped = ranking.unflatten(1, (groups, -1))
    allowed = _best(grouped.topk(topk // kept).values.sum(-1), kept)
    return grouped.masked_fill(~allowed[..., None], -torch.inf).flatten(1)


def _through_normalising(gradient: Any, scores: Any) -> Any:
    total = _total(scores)
    return (gradient - (gradient * scores).sum(-1, keepdim=True) / total) / total


def _through_scores(gradient: Any, scores: Any, score_function: str) -> Any:
    if score_function == "sigmoid":
        return gradient * scores * (1 - scores)
    return scores * (gradient - (gradient * scores).sum(-1, keepdim=True))
