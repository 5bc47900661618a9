"""NeMo's trainer, on CPU ranks."""

import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch.distributed as dist
from nemo import lightning as nl
from nemo.utils import logging

from nemo_overlap.rehearsal import stand_in


class RehearsalTrainer(nl.Trainer):
    """Where no launcher has started the ranks, `fit` forks them: NeMo then loads once, and the caller stays unpatched."""

    def fit(self, *args: Any, **kwargs: Any) -> None:
        train = partial(self._fit_as_rank, partial(super().fit, *args, **kwargs))
        if self.strategy.cluster_environment.creates_processes_externally:
            train()
            return
        with tempfile.TemporaryDirectory() as folder:
            _run_forked([partial(self._become_rank, rank, Path(folder), train) for rank in range(self.num_devices)])

    def _become_rank(self, rank: int, folder: Path, train: Callable[[], None]) -> None:
        loopback = socket.if_indextoname(1)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback)
        self.strategy.set_world_ranks()
        self.strategy.store = dist.FileStore(str(folder / "store"), self.num_devices)  # a file opens no port
        train()

    def _fit_as_rank(self, fit: Callable[[], None]) -> None:
        stand_in.install()
        logging.setLevel(logging.WARNING if self.is_global_zero else logging.ERROR)  # or the loss is buried
        fit()
        dist.barrier()  # a rank that leaves early breaks the others' last exchanges
        dist.destroy_process_group()


def _run_forked(ranks: list[Callable[[], None]]) -> None:
    processes = [multiprocessing.get_context("fork").Process(target=rank) for rank in ranks]
    try:
        for process in processes:
            process.start()
        running = list(processes)
        while running:
            ended = wait([process.sentinel for process in running])
            for process in [process for process in running if process.sentinel in ended]:
                process.join()
                running.remove(process)
                if process.exitcode:
                    rank = processes.index(process)
                    raise RuntimeError(f"Rank {rank} of the rehearsal ended with status {process.exitcode}; see above.")
    finally:
        for process in processes:
            if process.is_alive():  # it would wait for the failed rank for half an hour
                process.kill()
                process.join()
