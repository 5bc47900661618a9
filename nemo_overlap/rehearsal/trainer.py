"""NeMo's trainer, on CPU ranks."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from nemo import lightning as nl
from nemo.utils import logging

from nemo_overlap.plan.findings import JobError
from nemo_overlap.rehearsal import stand_in
from nemo_overlap.run_files import write_atomically
from nemo_overlap.training import folder_lock

_PR_SET_PDEATHSIG = 1
_STDERR = 2
_REFUSAL = "refusal"  # a file, since the run's status sees only what the first process raises


class RehearsalTrainer(nl.Trainer):
    """A trainer whose `fit` forks the ranks, where no launcher has started them.

    NeMo then loads once, and the caller stays unpatched.
    """

    def fit(self, *args: Any, **kwargs: Any) -> None:
        train = partial(self._fit_as_rank, partial(super().fit, *args, **kwargs))
        if self.strategy.cluster_environment.creates_processes_externally:
            train()
            return
        try:
            with tempfile.TemporaryDirectory() as folder:
                ranks = [partial(self._become_rank, rank, Path(folder), train) for rank in range(self.num_devices)]
                _run_forked(ranks, Path(folder, _REFUSAL))
        finally:
            folder_lock.release(self)  # this process took it, before there were ranks

    def _become_rank(self, rank: int, folder: Path, train: Callable[[], None]) -> None:
        _end_with_parent()
        faulthandler.enable(_STDERR)  # or a crash in native code leaves nothing to read
        os.register_at_fork(after_in_child=_end_with_parent)  # its checkpoint writers, too
        loopback = socket.if_indextoname(1)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback)
        os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning asks for more, and waits for a pool that the fork lost
        self.strategy.set_world_ranks()
        self.strategy.store = dist.FileStore(str(folder / "store"), self.num_devices)  # a file opens no port
        try:
            train()
        except JobError as refusal:
            write_atomically(folder / _REFUSAL, str(refusal))
            raise

    def _fit_as_rank(self, fit: Callable[[], None]) -> None:
        if isinstance(self.accelerator, CPUAccelerator):  # or it is the emulated GPU, which is there already
            stand_in.install()
        self.strategy.timers = None  # NeMo's progress line would gather them on rank 0 alone, which hangs gloo
        logging.setLevel(logging.WARNING if self.is_global_zero else logging.ERROR)  # or the loss is buried
        fit()
        dist.barrier()  # a rank that leaves early breaks the others' last exchanges
        dist.destroy_process_group()


def _run_forked(ranks: Sequence[Callable[[], None]], refusal: Path | None = None) -> None:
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


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
