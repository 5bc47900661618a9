"""Keeps Python's garbage collector from making stragglers."""

import gc
from typing import Any

from lightning.pytorch.callbacks import Callback


class CollectTogether(Callback):
    """Collects garbage on the same step on all ranks.

    Left alone, each rank pauses at another time, and all wait for each. NeMo's GarbageCollectionCallback turns the
    collector off when it is constructed, and never on again.
    """

    def __init__(self, every_steps: int = 100) -> None:
        self._every_steps = every_steps
        self._was_enabled = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % self._every_steps == 0:
            gc.collect()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._was_enabled:
            gc.enable()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
