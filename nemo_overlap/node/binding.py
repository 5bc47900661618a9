"""Binds each rank to the CPUs and the memory nearest its GPU, within what the scheduler gave it."""

import contextlib
import ctypes
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node.probe import Nearest
from nemo_overlap.node.python_startup import NEAREST_VARIABLE
from nemo_overlap.plan.records.job import Job

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # Python has no call for it, and an image may lack libnuma
_MPOL_DEFAULT = 0
_MPOL_PREFERRED = 1  # a strict policy would kill a rank whose own node is full while others are free
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Placement(NamedTuple):
    cpus: list[int]
    memory_policy: str


def is_one_rank(job: Job | None) -> bool:
    """Tells a rank from a launcher that is yet to start them. LOCAL_RANK cannot, since pyxis sets it for both."""
    if started_by_torchrun():
        return True
    tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1)) for name in ("TASKS", "NODES"))
    if job is None:
        return tasks > nodes
    return job.launcher is None and (tasks > nodes or job.gpus_per_node == 1)


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def bind_this_rank(nearest: Sequence[Nearest]) -> str | None:
    """Binds the calling process by its local rank. Returns what was done, in words; None if nothing is known."""
    local_rank = int(os.environ.get("LOCAL_RANK" if started_by_torchrun() else "SLURM_LOCALID", 0))
    if local_rank >= len(nearest) or not nearest[local_rank].cpus:
        return None
    own, allowed = nearest[local_rank], os.sched_getaffinity(0)
    near = allowed & set(own.cpus)
    # Slurm may have given the task CPUs of its own, on the far side. A few near ones are worse than all of those.
    too_few = len(near) < len(allowed) / (2 * len({each.cpus for each in nearest}))
    if too_few and len(near) < len(own.cpus):
        return (
            f"local rank {local_rank} is not bound: its CPUs are {as_ranges(allowed)}, and those nearest its GPU are "
            f"{as_ranges(set(own.cpus))}. Set the executor's exclusive=True, and add --cpu-bind=none to its srun_args"
        )
    bind(own, allowed)
    return f"local rank {local_rank} is bound to CPUs {as_ranges(os.sched_getaffinity(0))}, memory {_memory_policy()}"


def bind(nearest: Nearest, allowed_cpus: set[int]) -> None:
    """Binds the calling thread, and whatever it starts or becomes. A memory policy that is already there stays."""
    if cpus := allowed_cpus & set(nearest.cpus):
        os.sched_setaffinity(0, cpus)
    if nearest.memory_nodes and _memory_policy() == "default":
        _prefer_memory(nearest.memory_nodes)


def _prefer_memory(nodes: Sequence[int]) -> None:
    """Sets the memory policy; with no nodes, to the default."""
    if call := _SET_MEMPOLICY.get(platform.machine()):
        words = max(nodes, default=0) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
        mode = _MPOL_PREFERRED if nodes else _MPOL_DEFAULT
        # Where a container forbids this, Linux still places each page near the CPU that first touches it.
        ctypes.CDLL(None).syscall(ctypes.c_long(call), mode, mask, ctypes.c_ulong(64 * words + 1))


def _memory_policy() -> str:
    with contextlib.suppress(OSError), Path("/proc/self/numa_maps").open() as mappings:
        return mappings.readline().split()[1]
    return "default"  # a kernel without NUMA


def placement() -> Placement:
    return Placement(sorted(os.sched_getaffinity(0)), _memory_policy())


def leave_for_the_ranks(nearest: Sequence[Nearest], unbound: Placement) -> None:
    """Leaves the driver's answer to any ranks that a launcher will start, which bind themselves as Python starts."""
    left = {
        "nearest": [[each.cpus, each.memory_nodes] for each in nearest],
        "visible": os.environ.get(_VISIBLE),
        "unbound": unbound,
        "bound": placement(),
    }
    os.environ[NEAREST_VARIABLE] = json.dumps(left)


def bind_launched_rank() -> str | None:
    """Binds a rank that torchrun started, by what the boot stage left. Returns what was done, in words."""
    left = json.loads(os.environ.pop(NEAREST_VARIABLE))
    unbound = Placement(*left["unbound"])
    if placement() == Placement(*left["bound"]):  # the boot stage may have taken the launcher for a rank
        os.sched_setaffinity(0, unbound.cpus)
        if unbound.memory_policy == "default":
            _prefer_memory(())
    if os.environ.get(_VISIBLE) != left["visible"]:
        return f"the rank is not bound, because {_VISIBLE} has changed since the boot stage. Set it before that"
    return bind_this_rank([Nearest(tuple(cpus), tuple(nodes)) for cpus, nodes in left["nearest"]])


def as_ranges(numbers: set[int]) -> str:
    """Writes numbers as Linux does, such as 0-55,112-167."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
