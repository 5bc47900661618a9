"""NeMo's trainer, on CPU ranks."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from nemo import lightning as nl
from nemo.utils import logging

from nemo_overlap.plan.findings import JobError
from nemo_overlap.rehearsal import stand_in
from nemo_overlap.rehearsal.forking import become_rank, run_forked
from nemo_overlap.run_files import write_atomically
from nemo_overlap.training import folder_lock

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
                run_forked(ranks, Path(folder, _REFUSAL))
        finally:
            folder_lock.release(self)  # this process took it, before there were ranks

    def _become_rank(self, rank: int, folder: Path, train: Callable[[], None]) -> None:
        become_rank(rank)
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
