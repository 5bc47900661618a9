"""Binds each rank to the CPUs and the memory nearest its GPU, within what the scheduler gave it."""

import contextlib
import ctypes
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from nemo_overlap.node.probe import Nearest
from nemo_overlap.node.python_startup import NEAREST_VARIABLE

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # Python has no call for it, and an image may lack libnuma
_MPOL_PREFERRED = 1  # a strict policy would kill a rank whose own node is full while others are free


def is_one_rank(ranks_per_node: int | None) -> bool:
    """Tells a rank from a launcher that is yet to start them. LOCAL_RANK cannot, since pyxis sets it for both."""
    tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1)) for name in ("TASKS", "NODES"))
    return started_by_torchrun() or tasks > nodes or ranks_per_node == 1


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
    if len(near) < len(allowed) / (2 * len({each.cpus for each in nearest})):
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
    call = _SET_MEMPOLICY.get(platform.machine())
    if call and nearest.memory_nodes and _memory_policy() == "default":
        words = max(nearest.memory_nodes) // 64 + 1
        mask = sum(1 << node for node in nearest.memory_nodes).to_bytes(8 * words, "little")
        # Where a container forbids this, Linux still places each page near the CPU that first touches it.
        ctypes.CDLL(None).syscall(ctypes.c_long(call), _MPOL_PREFERRED, mask, ctypes.c_ulong(64 * words + 1))


def _memory_policy() -> str:
    with contextlib.suppress(OSError), Path("/proc/self/numa_maps").open() as mappings:
        return mappings.readline().split()[1]
    return "default"  # a kernel without NUMA


def leave_for_the_ranks(nearest: Sequence[Nearest]) -> None:
    """Leaves the driver's answer to the ranks that a launcher will start, which bind themselves as Python starts."""
    os.environ[NEAREST_VARIABLE] = json.dumps([[each.cpus, each.memory_nodes] for each in nearest])


def take_what_was_left() -> list[Nearest]:
    return [Nearest(tuple(cpus), tuple(nodes)) for cpus, nodes in json.loads(os.environ.pop(NEAREST_VARIABLE))]


def as_ranges(numbers: set[int]) -> str:
    """Writes numbers as Linux does, such as 0-55,112-167."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
