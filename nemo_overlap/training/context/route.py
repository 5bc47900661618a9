"""How blocks of keys and values, and their gradients, travel round one rank's ring."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nemo_overlap.plan.records.context_parallel import Groups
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
    sends_on: int  # with send/receive groups, neighbours send on different ones
    receives_on: int

    def start(self, outgoing: Any, tag: int) -> Transfer:
        incoming = torch.empty_like(outgoing)
        works: list[Any] = []
        # Every rank takes the groups in one order, and what shares a group is one batch; NCCL may deadlock otherwise.
        for index, group in enumerate(self.groups):
            batch = []
            if index == self.receives_on:
                batch.append(dist.P2POp(dist.irecv, incoming, self.source, group, tag))
            if index == self.sends_on:
                batch.append(dist.P2POp(dist.isend, outgoing, self.to, group, tag))
            if batch:
                works += dist.batch_isend_irecv(batch)
        return Transfer(works, outgoing, incoming)


class Route:
    """Passes blocks and their gradients round this rank's ring. A plain ring is a double ring with windows of one."""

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
        """Yields each member's index and block, this rank's first. The next travels while the caller works on one."""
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
        """Sends a gradient to the rank that gets this step's block next. After the last step, that is its owner."""
        ends_a_lap = (step + 1) % self._width == 0
        hop = self._gradient_onward if ends_a_lap else self._around
        return hop.start(gradient, _GRADIENT)


def _hop(own: RankGroups, cycles: Groups, groups: list[Any]) -> Hop:
    cycle = next(cycle for cycle in cycles if own.position in cycle)
    place = cycle.index(own.position)
    before, after = (place - 1) % len(cycle), (place + 1) % len(cycle)
    return Hop(own.ranks[cycle[after]], own.ranks[cycle[before]], groups, place % len(groups), before % len(groups))
