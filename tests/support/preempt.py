import os
import subprocess
import time

from lightning.pytorch.callbacks import Callback


class PreemptFirstAttempt(Callback):
    """Has Slurm send the signal with which it starts a preemption's grace time."""

    def on_train_batch_start(self, *_):
        if "SLURM_RESTART_COUNT" not in os.environ:
            subprocess.run(["scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"]], check=True)
            time.sleep(2)
