"""How blocks of keys and values, and their gradients, travel round one rank's ring."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nemo_overlap.plan.context_topology import Groups
from nemo_overlap.training.context.groups import RankGroups

# Gloo matches messages by tag. NCCL goes by their order, which is the same on every rank.
_BLOCK, _GRADIENT = 1, 2


class Transfer:
    """A send and a receive that are under way."""

    def __init__(self, works: list[Any], outgoing: Any, incoming: Any) -> None:
        self._works, self._outgoing, self._incoming = works, outgoing, incoming

    def wait(self) -> Any:
        while self._works:
            self._works.pop().wait()
        self._outgoing = None  # held until now, so that its memory was not reused
        return self._incoming


class Hop(NamedTuple):
    """One step along a cycle of ranks."""

    to: int
    source: int
    groups: list[Any]
    sends_on: int  # with twin groups, neighbours send on different ones
    receives_on: int

    def start(self, outgoing: Any, tag: int) -> Transfer:
        incoming = torch.empty_like(outgoing)
        works: list[Any] = []
        # Every rank takes the groups in one order, and what shares a group is one batch; NCCL may deadlock otherwise.
        for index, group in enumerate(self.groups):
            batch = [dist.P2POp(dist.irecv, incoming, self.source, group, tag)] * (index == self.receives_on)
            batch += [dist.P2POp(dist.isend, outgoing, self.to, group, tag)] * (index == self.sends_on)
            works += dist.batch_isend_irecv(batch) if batch else []
        return Transfer(works, outgoing, incoming)


class Route:
    """A plain ring is taken as a double ring with windows of one."""

    def __init__(self, own: RankGroups) -> None:
        context = own.context
        self.index = own.position // context.ulysses  # in the ring
        self._width, self._windows = context.window, context.ring // context.window
        if context.ring > 1:
            self._onward = _hop(own, context.kv_paths() or context.rings(), own.ring)
            self._gradient_onward = _hop(own, context.dkv_paths() or context.rings(), own.ring)
        if context.window > 1:
            self._around = _hop(own, context.windows(), own.window)

    @property
    def length(self) -> int:
        return self._width * self._windows

    def blocks(self, block: Any) -> Iterator[tuple[int, Any]]:
        """Each member's index and block, this rank's first. The next is in flight while the caller works on one."""
        window, offset = divmod(self.index, self._width)
        for lap in range(self._windows):
            # The slow link between windows gets a whole lap's time.
            onward = self._onward.start(block, _BLOCK) if lap < self._windows - 1 else None
            for step in range(self._width):
                arriving = self._around.start(block, _BLOCK) if step < self._width - 1 else onward
                yield (window - lap) % self._windows * self._width + (offset - step) % self._width, block
                if arriving:
                    block = arriving.wait()

    def pass_gradient(self, step: int, gradient: Any) -> Transfer:
        """To the rank that has this step's block at the next step; after the last step, that is its owner."""
        return (self._around if (step + 1) % self._width else self._gradient_onward).start(gradient, _GRADIENT)


def _hop(own: RankGroups, cycles: Groups, groups: list[Any]) -> Hop:
    cycle = next(cycle for cycle in cycles if own.position in cycle)
    place = cycle.index(own.position)
    before, after = (place - 1) % len(cycle), (place + 1) % len(cycle)
    return Hop(own.ranks[cycle[after]], own.ranks[cycle[before]], groups, place % len(groups), before % len(groups))
