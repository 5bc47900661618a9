"""Ring attention: queries stay, and meet one block of keys and values at a time.

Member i of a ring of n holds chunks i and 2n - 1 - i of the sequence. Under the causal mask, every block but its own
therefore costs it half of the full product, and no member waits for another.
"""

from typing import Any

import torch

from nemo_overlap.training.context import kernels
from nemo_overlap.training.context.route import Route


def ring_attention(query: Any, key: Any, value: Any, route: Route, scale: float | None) -> Any:
    return _RingAttention.apply(query, torch.stack([key, value]), route, scale)


def _visible(member: int, owner: int, tokens: int) -> tuple[slice, slice]:
    """Returns the member's queries that see any of the owner's keys, and those keys."""
    whole, early, late = slice(None), slice(tokens // 2), slice(tokens // 2, None)
    if owner == member:
        return whole, whole
    return (whole, early) if owner < member else (late, whole)


def _widened(tensor: Any) -> Any:
    """Returns the tensor in at least fp32. Sums over many blocks would lose too much in 16 bits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _RingAttention(torch.autograd.Function):
    """Attends over a ring. It saves only this rank's own block, and the backward pass sends the blocks round again."""

    @staticmethod
    def forward(ctx: Any, query: Any, own_block: Any, route: Route, scale: float | None) -> Any:
        for owner, block in route.blocks(own_block):
            rows, columns = _visible(route.index, owner, len(query))
            key, value = block[:, columns]
            part, part_log_sum, ctx.state = kernels.forward(query[rows], key, value, owner == route.index, scale)
            if owner == route.index:
                output, log_sum = _widened(part), part_log_sum
            else:
                weight = torch.sigmoid(part_log_sum - log_sum[rows])  # this block's share of the softmax so far
                output[rows].lerp_(_widened(part), weight.unsqueeze(-1))
                log_sum[rows] = torch.logaddexp(log_sum[rows], part_log_sum)
        output = output.to(query.dtype).contiguous()
        ctx.save_for_backward(query, own_block, output, log_sum)
        ctx.route, ctx.scale = route, scale
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Any) -> tuple[Any, ...]:
        query, own_block, output, log_sum = ctx.saved_tensors
        route, arriving = ctx.route, None
        query_gradient = torch.zeros_like(query, dtype=log_sum.dtype)
        for step, (owner, block) in enumerate(route.blocks(own_block)):
            rows, columns = _visible(route.index, owner, len(query))
            merged = output[rows], output_gradient[rows], log_sum[rows]
            inputs = query[rows], *block[:, columns]
            shares = kernels.backward(inputs, *merged, ctx.state, owner == route.index, ctx.scale)
            # The gradient follows its block one step behind, so it travelled while the kernel ran.
            block_gradient = arriving.wait() if arriving else torch.zeros_like(block, dtype=log_sum.dtype)
            for total, share in zip((query_gradient[rows], *block_gradient[:, columns]), shares, strict=True):
                total.add_(share)
            if route.length > 1:
                arriving = route.pass_gradient(step, block_gradient)
        if arriving:
            block_gradient = arriving.wait()
        return query_gradient.to(query.dtype), block_gradient.to(own_block.dtype), None, None
