"""The process groups that NeMo does not create: a hybrid's two levels, windows, and send/receive groups."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from megatron.core import parallel_state

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan, Groups, cp_ranks

_SEND_RECV_RING, _SEND_RECV_WINDOW = "cp_ring_twin", "cp_window_twin"  # users' YAML files have these names
NCCL_NAMES = ("cp_ulysses", "cp_ring", _SEND_RECV_RING, "cp_window", _SEND_RECV_WINDOW)
"""Our entries in NeMo's communicator YAML, beside Megatron's `cp` and `hcp`."""
_TIMEOUT = timedelta(minutes=30)  # as Megatron's groups have


@dataclass(frozen=True)
class RankGroups:
    """The context-parallel process groups that this rank is in."""

    context: ContextParallelPlan
    ranks: list[int]  # of its CP group, by position
    position: int
    ulysses: Any  # None without an all-to-all
    ring: list[Any]  # the group, and its send/receive group if it has one
    window: list[Any]
    stage: ExitStack  # closing it frees them


# Megatron builds the attention modules and cannot hand them our groups, and a model outlives the stage that built it.
# So they find each stage's groups here. Ours reads `_current` on each call.
_current: RankGroups | None = None
# TE's keeps the list that it was built with, so each stage refills the same one.
_hierarchy: list[Any] = []


def current() -> RankGroups:
    if _current is None:
        raise RuntimeError(
            "This model's attention is context-parallel, but its process groups exist only while a trainer with "
            "CommOverlapCallback runs. Call the model through trainer.fit, validate, test or predict."
        )
    return _current


def close_current_stage() -> None:
    """Closes the stack that the current groups were created with, if there are any."""
    if _current is not None:
        _current.stage.close()


def create(
    context: ContextParallelPlan,
    tp: int,
    stage: ExitStack,
    nccl_file: str | None = None,
    *,
    keep_until_exit: bool = False,
) -> RankGroups:
    """Creates the groups, which are the current ones until `stage` is closed. With `keep_until_exit`, it frees none.

    Every rank must call it: each creates every group, its own or not, in one order.
    """
    rank, every_cp = dist.get_rank(), cp_ranks(dist.get_world_size(), tp, context.size)
    ranks = next(ranks for ranks in every_cp if rank in ranks)
    whole = parallel_state.get_context_parallel_group()
    if (megatrons := dist.get_process_group_ranks(whole)) != ranks:
        message = (
            f"Megatron put rank {rank} in the CP group {megatrons}, and the plan in {ranks}. Let NeMo create the "
            "process groups, with TP and CP first in the order of ranks."
        )
        raise JobError(error("cp-rank-order", message))
    entries: dict[str, Any] = {}
    if nccl_file:
        entries = yaml.safe_load(Path(nccl_file).read_text()) or {}

    def new(positions: Groups, *names: str) -> Any:
        """Creates groups, and returns this rank's. The first of `names` that the YAML has gives the options."""
        name = next((name for name in names if name in entries), names[0])
        members = [[cp[position] for position in group] for cp in every_cp for group in positions]
        options = parallel_state.get_nccl_options(name, entries) if _on_nccl() else None
        group = _new_groups(members, options, names[0])
        if not keep_until_exit:
            stage.callback(_free, group)
        return group

    ring_names = ("cp_ring", "hcp") if context.hierarchical else ("cp",)
    if context.hierarchical:
        ulysses = new(context.ulysses_groups(), "cp_ulysses", "hcp")
        ring = [new(context.rings(), *ring_names)]
    elif context.ulysses > 1:
        ulysses, ring = whole, []
    else:
        ulysses, ring = None, [whole]
    window = []
    if context.window > 1:
        window.append(new(context.windows(), "cp_window", *ring_names))
    if context.send_recv_groups:
        ring.append(new(context.rings(), _SEND_RECV_RING, *ring_names))
    if context.send_recv_groups and window:
        window.append(new(context.windows(), _SEND_RECV_WINDOW, "cp_window", *ring_names))

    own = RankGroups(context, ranks, ranks.index(rank), ulysses, ring, window, stage)
    _make_current(own)
    stage.callback(_clear_current)
    if context.own_attention:
        # NCCL connects a group on its first use and needs every member for that, but not all send on each group.
        for group in (*ring, *window):
            dist.all_reduce(torch.zeros(1, device="cuda" if _on_nccl() else "cpu"), group=group)
    return own


def _make_current(own: RankGroups) -> None:
    global _current
    _current = own
    if own.context.hierarchical:
        _hierarchy[:] = own.ulysses, own.ring[0]
        parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS = _hierarchy


def _clear_current() -> None:
    global _current
    _current = None
    _hierarchy.clear()
    if parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS is _hierarchy:
        parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS = None


def _free(group: Any) -> None:
    if dist.is_initialized() and group in dist.distributed_c10d._world.pg_map:  # or it went with the default one
        dist.destroy_process_group(group)


def _on_nccl() -> bool:
    return "nccl" in dist.get_backend()


def _new_groups(members: Groups, options: Any, name: str) -> Any:
    """Creates a group for each list of ranks, and returns the one that this rank is in."""
    made = [dist.new_group(ranks, timeout=_TIMEOUT, pg_options=options, group_desc=name) for ranks in members]
    return next(group for group, ranks in zip(made, members, strict=True) if dist.get_rank() in ranks)
