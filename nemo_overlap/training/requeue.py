"""Saves before Slurm takes the nodes away, and asks the batch script to requeue the job."""

import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from megatron.core.dist_checkpointing.strategies import filesystem_async
from nemo.utils import logging

from nemo_overlap.mcore.shielding import shield_children, shielded_queue
from nemo_overlap.run_files import DEADLINE_VARIABLE, REQUEUE_MARKER_VARIABLE

_GO_ON, _OUT_OF_TIME, _TERMINATED = 0, 1, 2  # the largest of the ranks' causes counts


class SaveBeforeStop(Callback):
    """Ends training after a step, with a whole checkpoint, on SIGTERM or `lead_s` before the time limit.

    The time limit is read off the clock, because torchrun gives its workers only half a minute after a signal.
    """

    def __init__(self, lead_s: int) -> None:
        self._lead_s = lead_s
        self._terminated = False
        self._step_started = 0.0
        self._old_handler: Any = None
        self._old_queue: list[Any] = []  # Megatron's, which may be None, while ours is in its place

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        shield_children(stage == "fit")
        if stage == "fit" and trainer.checkpoint_callback and not self._old_queue:
            self._old_queue.append(filesystem_async._results_queue)
            filesystem_async._results_queue = shielded_queue()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._old_handler = signal.signal(signal.SIGTERM, self._note_sigterm)
        deadline = os.environ.get(DEADLINE_VARIABLE, "")
        if REQUEUE_MARKER_VARIABLE in os.environ and not deadline.isdecimal() and trainer.is_global_zero:
            logging.warning(
                f"nemo-overlap: Slurm did not say when this job ends ({DEADLINE_VARIABLE}={deadline!r}), so it will "
                "not save ahead of its time limit. The batch script's log shows what squeue answered."
            )

    def on_train_batch_start(self, *_: Any) -> None:
        self._step_started = time.time()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        agreed = torch.tensor(self._cause_to_stop(), device=torch.cuda.current_device())
        dist.all_reduce(agreed, dist.ReduceOp.MAX)  # all ranks must stop after the same step
        cause = agreed.item()
        if cause != _GO_ON and trainer.global_step != trainer.max_steps and trainer.checkpoint_callback:
            self._save_and_stop(trainer, "its time is nearly up" if cause == _OUT_OF_TIME else "it got SIGTERM")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Saves the last step if it has no checkpoint yet.

        If that step is one that validates, NeMo takes it for saved, though a save by the clock is not.
        """
        saver = trainer.checkpoint_callback
        if saver and self._step_started and saver._last_global_step_saved != trainer.global_step:
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        shield_children(False)
        if self._old_queue:  # our queue's process ends when the last save has let go of it
            filesystem_async._results_queue = self._old_queue.pop()
        # After a fit that ends well, Lightning has already put back the handler from before its own.
        if signal.getsignal(signal.SIGTERM) == self._note_sigterm:
            signal.signal(signal.SIGTERM, self._old_handler)
        self._old_handler = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _note_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def _cause_to_stop(self) -> int:
        if self._terminated:
            return _TERMINATED
        deadline, now = os.environ.get(DEADLINE_VARIABLE, ""), time.time()
        next_step_ends = now + (now - self._step_started)
        if deadline.isdecimal() and next_step_ends + self._lead_s > int(deadline):
            return _OUT_OF_TIME
        return _GO_ON

    def _save_and_stop(self, trainer: Any, why: str) -> None:
        logging.warning(f"nemo-overlap: saving and stopping after step {trainer.global_step}, because {why}.")
        saver = trainer.checkpoint_callback
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
        if trainer.strategy.async_save:
            trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
        if trainer.is_global_zero and (marker := os.environ.get(REQUEUE_MARKER_VARIABLE)):
            Path(marker).touch()
        dist.barrier()  # the first rank to exit may take the others with it
        trainer.should_stop = True
        trainer.limit_val_batches = 0  # Lightning would validate on its way out
