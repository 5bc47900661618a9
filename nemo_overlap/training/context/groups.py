"""The process groups that NeMo does not create: a hybrid's two levels, windows, and twins."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from megatron.core import parallel_state

from nemo_overlap.plan.context_topology import Context, Groups, cp_ranks
from nemo_overlap.plan.findings import JobError, error

NCCL_NAMES = ("cp_ulysses", "cp_ring", "cp_ring_twin", "cp_window", "cp_window_twin")
"""Our entries in NeMo's communicator YAML, beside Megatron's `cp` and `hcp`."""
_TIMEOUT = timedelta(minutes=30)  # as Megatron's groups have


@dataclass(frozen=True)
class RankGroups:
    """This rank's part in a context."""

    context: Context
    ranks: list[int]  # of its CP group, by position
    position: int
    ulysses: Any  # None without an all-to-all
    ring: list[Any]  # the group, and its twin if it has one
    window: list[Any]


_current: RankGroups | None = None
_created: list[Any] = []
# TE's attention keeps the list that it was built with. Refilling the same one serves a model's later stages too.
_hierarchy: list[Any] = []


def current() -> RankGroups:
    if _current is None:
        raise RuntimeError(
            "This model's attention is context-parallel, but its process groups exist only while a trainer with "
            "CommOverlapCallback runs. Call the model through trainer.fit, validate, test or predict."
        )
    return _current


def keep_until_exit() -> None:
    """For groups that a CUDA graph will capture: NCCL waits for that graph's end before it frees one."""
    _created.clear()


def create(context: Context, tp: int, nccl_file: str | None = None) -> RankGroups:
    """Collective: every rank creates every group, its own or not, in one order."""
    global _current
    destroy()
    rank, every_cp = dist.get_rank(), cp_ranks(dist.get_world_size(), tp, context.size)
    ranks, whole = next(ranks for ranks in every_cp if rank in ranks), parallel_state.get_context_parallel_group()
    if (megatrons := dist.get_process_group_ranks(whole)) != ranks:
        message = (
            f"Megatron put rank {rank} in the CP group {megatrons}, and the plan in {ranks}. Let NeMo create the "
            "process groups, with TP and CP first in the order of ranks."
        )
        raise JobError(error("cp-rank-order", message))
    entries = (yaml.safe_load(Path(nccl_file).read_text()) if nccl_file else None) or {}

    def new(positions: Groups, *names: str) -> Any:
        """The first of `names` that the YAML has gives the options."""
        name = next((name for name in names if name in entries), names[0])
        members = [[cp[position] for position in group] for cp in every_cp for group in positions]
        return _new_groups(members, parallel_state.get_nccl_options(name, entries) if _on_nccl() else None, names[0])

    ring_names = ("cp_ring", "hcp") if context.hierarchical else ("cp",)
    if context.hierarchical:
        ulysses, ring = new(context.ulysses_groups(), "cp_ulysses", "hcp"), [new(context.rings(), *ring_names)]
        _hierarchy[:] = ulysses, ring[0]
        parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS = _hierarchy
    else:
        ulysses, ring = (whole, []) if context.ulysses > 1 else (None, [whole])
    window = [new(context.windows(), "cp_window", *ring_names)] if context.window > 1 else []
    if context.twin_groups:
        ring.append(new(context.rings(), "cp_ring_twin", *ring_names))
    if context.twin_groups and window:
        window.append(new(context.windows(), "cp_window_twin", "cp_window", *ring_names))

    # NCCL connects a group on its first use and needs every member for that, but not all send on each twin.
    for group in (*ring, *window) if context.own_attention else ():
        dist.all_reduce(torch.zeros(1, device="cuda" if _on_nccl() else "cpu"), group=group)
    _current = RankGroups(context, ranks, ranks.index(rank), ulysses, ring, window)
    return _current


def destroy() -> None:
    global _current
    _current = None
    _hierarchy.clear()
    if parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS is _hierarchy:
        parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS = None
    while _created:
        group = _created.pop()
        if dist.is_initialized() and group in dist.distributed_c10d._world.pg_map:  # or it went with the default one
            dist.destroy_process_group(group)


def _on_nccl() -> bool:
    return "nccl" in dist.get_backend()


def _new_groups(members: Groups, options: Any, name: str) -> Any:
    """Returns the one that this rank is in."""
    for ranks in members:
        group = dist.new_group(ranks, timeout=_TIMEOUT, pg_options=options, group_desc=name)
        if dist.get_rank() in ranks:
            _created.append(group)
    return _created[-1]
