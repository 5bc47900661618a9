"""Runs a rehearsal's ranks as forks of one process, so that the libraries load once."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_STDERR = 2


def become_rank(rank: int) -> None:
    end_with_parent()
    faulthandler.enable(_STDERR)  # or a crash in native code leaves nothing to read
    os.register_at_fork(after_in_child=end_with_parent)  # its checkpoint writers, too
    loopback = socket.if_indextoname(1)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback)
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning asks for more, and waits for a pool that the fork lost


def run_forked(ranks: Sequence[Callable[[], None]], refusal: Path | None = None) -> None:
    processes = [multiprocessing.get_context("fork").Process(target=rank) for rank in ranks]
    for process in processes:
        process.start()

    def pass_on(*_: Any) -> None:
        """Passes SIGTERM on to the ranks. They save before they stop, and this process must outlive them."""
        for process in processes:
            process.terminate()

    before = signal.signal(signal.SIGTERM, pass_on)
    try:
        # Polled, because a dead rank's own children keep its sentinel open.
        while True:
            statuses = [process.exitcode for process in processes]
            if set(statuses) == {0}:
                return
            for rank, status in enumerate(statuses):
                if status:
                    why = f"\n{refusal.read_text(encoding='utf-8')}" if refusal and refusal.exists() else ""
                    raise RuntimeError(f"Rank {rank} of the rehearsal ended with status {status}; see above.{why}")
            time.sleep(0.05)
    finally:
        signal.signal(signal.SIGTERM, before)
        for process in processes:
            process.kill()  # any that is left would wait for the failed rank for half an hour
            process.join()


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
