"""What the ranks tell each other, once they have a process group."""

from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def gather(value: _T) -> list[_T]:
    """Returns every rank's value, in the order of the ranks."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def split_tp_group(places: list[tuple[str, str | None]], tp: int) -> str | None:
    """Names the nodes of the first TP group that NVLink does not join, given each rank's node and NVLink fabric."""
    for first in range(0, len(places), tp):
        nodes, fabrics = map(set, zip(*places[first : first + tp], strict=True))
        if len(nodes) > 1 and (len(fabrics) > 1 or None in fabrics):
            return ", ".join(sorted(map(str, nodes)))
    return None
