"""Our context-parallel attention on CPU ranks: memory against CP, and what the ring's overlap saves on a slow link.

Run as `python -m benchmarks.context_parallel`, on Linux. It shows the mechanism, and says nothing of GPUs.
"""

import ctypes
import json
import os
import re
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

from benchmarks import shaped_link

if __name__ == "__main__":
    shaped_link.enter_private_network()  # it starts the command again, so it comes before the slow imports

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_overlap.plan.rules.context_parallel import ContextParallelPlan
from nemo_overlap.training.context import groups, route
from nemo_overlap.training.context.attention import attend

TOKENS, HEADS, KV_HEADS, CHANNELS = 8192, 8, 2, 64
TIMED_TOKENS, ROUNDS = 4096, 7
_M_MMAP_THRESHOLD = -3


def on_ranks(context, measure):
    """What `measure` returns on each rank."""

    def as_rank(rank, folder):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(folder / "store"), context.size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=context.size)
        parallel_state.initialize_model_parallel(context_parallel_size=context.size, create_gloo_process_groups=False)
        with ExitStack() as stage:
            own = groups.create(context, 1, stage)
            (folder / str(rank)).write_text(json.dumps(measure(own)))
            dist.barrier()

    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.start_processes(as_rank, (Path(name),), context.size, start_method="fork")
        return [json.loads(Path(name, str(rank)).read_text()) for rank in range(context.size)]


def forward_and_backward(own, tokens=TOKENS):
    shapes = [(tokens // own.context.size, 1, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    output = attend(*(torch.randn(shape, requires_grad=True) for shape in shapes), own)
    output.backward(torch.randn_like(output))


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(own):
    """The growth of resident memory, which counts inputs, gradients, buffers in flight and the kernels' scratch."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)  # so that a freed tensor leaves the process at once
    forward_and_backward(own, TOKENS // 8)  # loads the kernels' code
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_mib("VmRSS")
    forward_and_backward(own)
    return resident_mib("VmHWM") - before


def blocking_transfers():
    start = route.Hop.start

    def start_and_wait(*arguments):
        transfer = start(*arguments)
        transfer.wait()
        return transfer

    return mock.patch.object(route.Hop, "start", start_and_wait)


def seconds(own):
    """Medians with overlapped and with blocking transfers, which take turns so that they meet the same machine."""

    def once(mode):
        dist.barrier()
        began = time.perf_counter()
        with mode():
            forward_and_backward(own, TIMED_TOKENS)
        dist.barrier()
        return time.perf_counter() - began

    once(nullcontext)
    rounds = [(once(nullcontext), once(blocking_transfers)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def label(context):
    name = f"CP {context.size} {context.algorithm}"
    return f"{name} with send/receive groups" if context.send_recv_groups else name


def main():
    print(
        f"One attention call, forward and backward: {TOKENS} tokens, {HEADS} heads, {KV_HEADS} KV heads of {CHANNELS}"
    )
    contexts = [
        *(ContextParallelPlan(size) for size in (1, 2, 4, 8)),
        ContextParallelPlan(8, ulysses=2),
        ContextParallelPlan(8, window=4),
    ]
    peaks = [max(on_ranks(context, peak_mib)) for context in contexts]
    for context, peak in zip(contexts, peaks, strict=True):
        print(f"  {label(context)}: {peak:.1f} MiB on the fullest rank, {peak / peaks[0]:.2f} of CP 1", flush=True)

    rings = [ContextParallelPlan(2), ContextParallelPlan(4)]
    others = [ContextParallelPlan(4, send_recv_groups=True, own_attention=True), ContextParallelPlan(4, window=2)]
    for gbps, timed in {None: rings, 1: rings, 0.5: rings + others}.items():
        shaped_link.shape(gbps)
        print(f"{TIMED_TOKENS} tokens on loopback, " + (f"at {gbps} Gbit/s" if gbps else "not shaped"))
        for context in timed:
            overlapped, blocking = on_ranks(context, seconds)[0]
            times = f"overlapped {overlapped:.2f} s, blocking {blocking:.2f} s"
            print(f"  {label(context)}: {times}, ratio {overlapped / blocking:.2f}", flush=True)


if __name__ == "__main__":
    main()
