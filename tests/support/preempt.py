"""Lets a test preempt a job at a known step. This file also runs in containers, where it has only itself."""

import os
import signal
import time
from pathlib import Path

import torch.distributed as dist
from lightning.pytorch.callbacks import Callback

WAITING = "waiting-for-preemption"


class AwaitPreemption(Callback):
    """Holds a job's first attempt after its first periodic save, until SIGTERM. A file in its log folder says so."""

    def __init__(self):
        self.signalled = False

    def on_train_batch_start(self, trainer, *_):
        if (
            "SLURM_RESTART_COUNT" in os.environ
            or trainer.global_step != trainer.checkpoint_callback._every_n_train_steps
        ):
            return
        trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
        handler = signal.getsignal(signal.SIGTERM)

        def pass_on(*arguments):
            self.signalled = True
            handler(*arguments)

        signal.signal(signal.SIGTERM, pass_on)
        dist.barrier()
        Path(trainer.checkpoint_callback.dirpath).with_name(WAITING).touch()
        while not self.signalled:
            time.sleep(0.1)
