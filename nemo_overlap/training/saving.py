"""Saves checkpoints under their step, and keeps the newest and the milestones."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

from nemo import lightning as nl
from nemo.lightning.ckpt_utils import ckpt_to_dir
from nemo.utils import logging

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.node import retention
from nemo_overlap.node.checkpoints import folder_of
from nemo_overlap.node.going_back import set_aside_after
from nemo_overlap.plan.findings import JobError, error, note, warning
from nemo_overlap.training import folder_lock
from nemo_overlap.training.seeding import Seeded


class SaveByStep(nl.ModelCheckpoint):
    """NeMo's checkpoint callback, with `keep_last` and `keep_every` in place of its one `-last` checkpoint.

    The other arguments are NeMo's, and `save_top_k` still saves the best checkpoints beside ours. Saved jobs name this
    class.
    """

    def __init__(
        self,
        keep_last: int,
        keep_every: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        save_top_k: int = 0,
        monitor: str | None = "val_loss",
        **others: Any,
    ) -> None:
        super().__init__(
            every_n_train_steps=every_n_train_steps,
            train_time_interval=train_time_interval,
            save_top_k=save_top_k,
            monitor=monitor if save_top_k else None,
            **others,
        )
        self.retention = retention.Retention(keep_last, keep_every)
        self._newest_step = 0
        self._being_saved = Path()
        self._deleter: ThreadPoolExecutor | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if len(seen := set(gather(folder_of(trainer.ckpt_path or "nothing").name))) > 1:
            names = " and ".join(sorted(seen))
            message = f"The ranks would resume from {names}. Put dir on a file system that all nodes share."
            raise JobError(error("checkpoints-differ", message))
        super().setup(trainer, pl_module, stage)

    def nemo_topk_check_previous_run(self) -> None:
        """NeMo would rank and delete every checkpoint in the folder. The callback's saved state lists our own."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._newest_step = step = trainer.global_step
        folder_lock.require_held(trainer)
        if trainer.is_global_zero:
            if aside := set_aside_after(Path(self.dirpath), step):
                message = f"The run goes back to step {step}. Its later checkpoints are now in {aside}, and stay there."
                logging.warning(f"nemo-overlap: {note('went-back', message)}")
            _try_to_tidy(retention.drop_stray_markers, Path(self.dirpath))
            _try_to_tidy(retention.link_newest, Path(self.dirpath))
        super().on_train_start(trainer, pl_module)

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        super().on_train_batch_end(trainer, *arguments)
        if self.retention.is_milestone(trainer.global_step):
            self._save_last_checkpoint(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.every_n_epochs:  # Lightning would save after each validation, whatever the interval
            super().on_validation_end(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_last_checkpoint(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._deleter:
            self._deleter.shutdown()
            self._deleter = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning counts a batch as completed only after its save, so each resume would put validation a step later.
        batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        batches["completed"] = batches["processed"]

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._being_saved.name:  # or a script has called `trainer.save_checkpoint`
            for seeded in (callback for callback in trainer.callbacks if isinstance(callback, Seeded)):
                seeded.save(trainer, self._being_saved)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: Any = None) -> None:
        step = trainer.global_step
        if not self.save_last or trainer.fast_dev_run or step == self._newest_step:
            return
        folder_lock.require_held(trainer)
        names = itertools.chain([f"step={step}"], (f"step={step}-v{version}" for version in itertools.count(1)))
        files = (str(Path(self.dirpath, name + self.FILE_EXTENSION)) for name in names)
        self.last_model_path = next(file for file in files if not self.file_exists(file, trainer))
        if trainer.is_global_zero:
            Path(self.dirpath).mkdir(parents=True, exist_ok=True)
            self.retention.mark(ckpt_to_dir(self.last_model_path), step)
        self._newest_step, self._last_time_checked = step, time.monotonic()
        if self.save_context_on_train_end and step == trainer.max_steps:
            self.always_save_context = True
        self._save_checkpoint(trainer, self.last_model_path)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        self._being_saved = ckpt_to_dir(filepath)
        try:
            super()._save_checkpoint(trainer, filepath)
        finally:
            self._being_saved = Path()

    def _get_finalize_save_checkpoint_callback(self, trainer: Any, *arguments: Any) -> Callable[[], None]:
        mark_whole = super()._get_finalize_save_checkpoint_callback(trainer, *arguments)

        def finalize() -> None:
            folder_lock.require_held(trainer)  # or another job may be writing under the same name
            mark_whole()
            if trainer.is_global_zero:
                _try_to_tidy(retention.link_newest, Path(self.dirpath))
                _try_to_tidy(self._delete_expired, Path(self.dirpath))

        return finalize

    def _delete_expired(self, folder: Path) -> None:
        self._deleter = self._deleter or ThreadPoolExecutor(1)  # no step should wait while a terabyte is deleted
        for expired in self.retention.expire(folder):
            self._deleter.submit(_try_to_tidy, retention.delete, expired)


def _try_to_tidy(chore: Callable[[Path], None], path: Path) -> None:
    try:
        chore(path)
    except OSError as problem:
        message = f"Training goes on, but {path} could not be tidied: {problem}. Watch the disk's free space."
        logging.warning(f"nemo-overlap: {warning('checkpoints-not-tidied', message)}")
