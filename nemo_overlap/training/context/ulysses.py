"""The all-to-all that trades a part of the sequence with all heads for a longer part with some of them.

Member m of a group of n holds an early chunk and a late one. The early chunks follow each other in the members' order
and the late ones in reverse, so together they make the balanced split of a ring that is n times shorter.
"""

from typing import Any

import torch
import torch.distributed as dist


def split_heads(tensor: Any, group: Any) -> Any:
    """Turns [tokens, batch, heads, channels] into [n x tokens, batch, heads / n, channels]."""
    return _Trade.apply(tensor, group, _to_heads, _to_sequence)


def split_sequence(tensor: Any, group: Any) -> Any:
    """Undoes `split_heads`."""
    return _Trade.apply(tensor, group, _to_sequence, _to_heads)


class _Trade(torch.autograd.Function):
    """Runs an all-to-all under autograd. It only moves elements, so its gradient moves them back."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, group: Any, there: Any, back: Any) -> Any:
        ctx.group, ctx.back = group, back
        return there(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return ctx.back(gradient, ctx.group), None, None, None


def _to_heads(tensor: Any, group: Any) -> Any:
    by_member = _all_to_all(tensor.unflatten(2, (group.size(), -1)).movedim(2, 0), group)
    early, late = by_member.chunk(2, dim=1)
    return torch.cat([*early, *late.unbind()[::-1]])


def _to_sequence(tensor: Any, group: Any) -> Any:
    early, late = tensor.unflatten(0, (2, group.size(), -1))
    by_member = _all_to_all(torch.cat([early, late.flip(0)], dim=1), group)
    return by_member.movedim(0, 2).flatten(2, 3)


def _all_to_all(outgoing: Any, group: Any) -> Any:
    outgoing = outgoing.contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    return incoming
