"""Sorts a trace's events into compute, communication and steps."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from nemo_overlap.report import kernels, kinds
from nemo_overlap.report.intervals import Interval, union, without
from nemo_overlap.report.trace import Event, Trace, refusal

_LONG_GAP = 0.25  # of a step; in a shorter one, the GPU is only catching up with the host
_CPU_OPERATOR = ("cpu_op", "Operator")  # the second of each pair is from before PyTorch 1.12
_KERNEL = ("kernel", "Kernel")
_COPY = ("gpu_memcpy", "Memcpy")


class Transfer(NamedTuple):
    start: float
    end: float
    kind: str
    name: str


@dataclass
class Activity:
    """What one rank did, in microseconds."""

    device: str  # gpu or cpu
    compute: list[Interval]
    transfers: list[Transfer]
    steps: list[tuple[float, float, str]]
    other_gpus: int = 0  # seen in the trace, and left out

    def pauses(self) -> list[Interval]:
        """Returns the long gaps between marked steps, in which a job saves or validates."""
        shortest = min((end - start for start, end, _ in self.steps), default=0)
        gaps = ((earlier[1], later[0]) for earlier, later in pairwise(self.steps))
        return [(start, end) for start, end in gaps if end - start > _LONG_GAP * shortest]

    def without(self, pauses: list[Interval]) -> "Activity":
        if not pauses:
            return self
        left = (
            each._replace(start=start, end=end) for each in self.transfers for start, end in without([each[:2]], pauses)
        )
        return replace(self, compute=without(self.compute, pauses), transfers=list(left))


@dataclass
class _Track:
    """A GPU, or a thread of the CPU."""

    edges: "array[float]" = field(default_factory=lambda: array("d"))  # of compute: start, end, start, end...
    transfers: list[Transfer] = field(default_factory=list)
    peer_copies: list[Transfer] = field(default_factory=list)
    launches: list[tuple[float, str]] = field(default_factory=list)

    def compute(self, start: float, end: float) -> None:
        edges = self.edges
        if not (edges and edges[-2] <= start and end <= edges[-1]):  # most operators are called by another
            edges.append(start)
            edges.append(end)

    def intervals(self) -> "zip[Interval]":
        return zip(self.edges[::2], self.edges[1::2], strict=True)


def activity_of(trace: Trace, planned: set[str]) -> Activity:
    """`planned` has the parallelisms of the run, for a trace that does not list its groups."""
    gpus: defaultdict[int | str, _Track] = defaultdict(_Track)
    threads: defaultdict[int | str, _Track] = defaultdict(_Track)
    in_use = kinds.parallelisms_in(trace.groups) or planned
    steps = []
    for event in trace.spans:
        name, start, end = event.name, event.ts, event.ts + event.dur
        if event.cat in _KERNEL:
            _add_kernel(gpus[event.pid], event, in_use)
        elif name.startswith("aten::"):
            if event.cat in _CPU_OPERATOR:
                threads[event.tid].compute(start, end)
        elif event.cat == "gpu_user_annotation":  # repeats the CPU's annotation on the GPU's timeline
            continue
        elif name.startswith("c10d::"):
            threads[event.tid].launches.append((start, name))
        elif name.startswith("gloo:"):
            threads[event.tid].transfers.append(Transfer(start, end, kinds.collective_of(name), name))
        elif name.startswith("ProfilerStep#"):
            steps.append((start, end, name))
        elif event.cat in _COPY and "PtoP" in name:
            gpus[event.pid].peer_copies.append(Transfer(start, end, "tp", name))

    if not (gpus or threads):
        cause = "is no PyTorch profiler trace: it has no kernel and no operator. Record one with profile_steps=."
        raise refusal("not-a-trace", trace.path, cause)
    steps.sort()
    gloo = _gloo_transfers(list(threads.values()), in_use)
    if not gpus:
        # The copies that gloo's own threads make are part of their transfers.
        workers = [thread for thread in threads.values() if thread.launches or not _serves_collectives(thread)]
        return Activity("cpu", union(each for thread in workers for each in thread.intervals()), gloo, steps)
    gpu = max(gpus.values(), key=lambda track: len(track.edges) + len(track.transfers))
    # Userbuffers move their data with the copy engine, and launch kernels only to signal and to wait.
    copies = gpu.peer_copies if any("userbuffers" in transfer.name for transfer in gpu.transfers) else []
    return Activity("gpu", union(gpu.intervals()), [*gpu.transfers, *copies, *gloo], steps, len(gpus) - 1)


def _add_kernel(gpu: _Track, kernel: Event, in_use: set[str]) -> None:
    start, end = kernel.ts, kernel.ts + kernel.dur
    if (kind := kernels.traffic_of(kernel.name)) is None:
        gpu.compute(start, end)
        return
    if kind == kernels.NCCL:
        kind = kinds.nccl_kind(kernel, in_use)
    elif kind == kernels.COLLECTIVE:
        kind = kinds.by_elimination(kinds.collective_of(kernel.name), in_use)
    gpu.transfers.append(Transfer(start, end, kind, kernel.name))


def _serves_collectives(thread: _Track) -> bool:
    return any(transfer.kind != kinds.SEND_RECEIVE for transfer in thread.transfers)


def _gloo_transfers(threads: list[_Track], in_use: set[str]) -> list[Transfer]:
    """Returns gloo's transfers, each with the parallelism that it most likely serves.

    Each of gloo's threads serves one group, and Megatron coalesces only its data-parallel collectives.
    """
    launches = sorted(
        (start, "coalesced" in name)
        for thread in threads
        for start, name in thread.launches
        if kinds.collective_of(name) != kinds.SEND_RECEIVE
    )

    def follows_a_bucket(transfer: Transfer) -> bool:
        index = bisect_right(launches, (transfer.start, True))
        return index > 0 and launches[index - 1][1]

    transfers = []
    for thread in threads:
        votes: Counter[bool] = Counter(map(follows_a_bucket, thread.transfers))
        data_parallel = "dp" in in_use and not thread.launches and votes[True] > votes[False]
        transfers += [
            transfer._replace(kind="dp" if data_parallel else kinds.by_elimination(transfer.kind, in_use))
            for transfer in thread.transfers
        ]
    return transfers
