"""Spoils chosen trials of a tuning, and makes one setting truly faster."""

import os
import signal
import time
from pathlib import Path

from lightning.pytorch.callbacks import Callback

from nemo_overlap.node.handoff import Node


class Spoil(Callback):
    """`faults` maps a trial's number to `kill`, `hang`, `memory` or `loss`. Steps wait unless the bucket is `best`."""

    def __init__(self, faults, best=None, wait_s=0.0):
        self.faults, self.best, self.wait_s = faults, best, wait_s

    def on_train_batch_start(self, trainer, *_):
        if trainer.strategy.ddp_config.bucket_size != self.best:
            time.sleep(self.wait_s)
        fault = self.faults.get(Path(Node.of_this_process().task.job.run_dir).name.removeprefix("trial-"))
        if trainer.global_step != 3:
            return
        if fault == "loss":
            for weight in trainer.strategy.megatron_parallel.parameters():
                weight.data.mul_(5)
        elif trainer.global_rank < trainer.world_size - 1:
            return
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(3600)
        elif fault == "memory":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
