"""Spoils chosen trials of a tuning, and makes one setting truly faster."""

import os
import signal
import time
from pathlib import Path

from lightning.pytorch.callbacks import Callback

from nemo_overlap.node.handoff import Node


class Spoil(Callback):
    """`faults` maps a trial's number to `kill` or `hang`. A step lasts `step_s`, and half with the `best` bucket."""

    def __init__(self, faults, best, step_s):
        self.faults, self.best, self.step_s = faults, best, step_s

    def on_train_batch_end(self, trainer, *_):
        step_s = self.step_s / 2 if trainer.strategy.ddp_config.bucket_size == self.best else self.step_s
        time.sleep(max(0, self.began + step_s - time.monotonic()))

    def on_train_batch_start(self, trainer, *_):
        self.began = time.monotonic()
        fault = self.faults.get(Path(Node.of_this_process().task.job.run_dir).name.removeprefix("trial-"))
        if trainer.global_step != 3 or trainer.global_rank < trainer.world_size - 1:
            return
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(3600)
