"""Tells the tuner how a trial is doing."""

import json
import math
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning.pytorch.callbacks import Callback

from nemo_overlap.node.handoff import Node
from nemo_overlap.run_files import TRIAL_STEPS_FILE


class TrialSteps(Callback):
    """Appends a line for each step to a file in the trial's folder: its seconds, its loss and its gradient norm."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        node = Node.of_this_process()
        self._folder = node.task.job.run_dir if node and node.task.job else None
        self._began = perf_counter()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not (trainer.is_global_zero and self._folder):
            return
        loss, norm = (_finite(trainer.callback_metrics.get(name)) for name in ("reduced_train_loss", "grad_norm"))
        now = perf_counter()  # after reading those, which waits for the GPU
        seconds, self._began = now - self._began, now
        with Path(self._folder, TRIAL_STEPS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps([seconds, loss, norm]) + "\n")


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(float(value)) else None
