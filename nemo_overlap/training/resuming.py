"""Resumes from the checkpoint that the boot stage planned for, and lets a finished run be."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Callback
from nemo import lightning as nl
from nemo.utils import AppState, logging

from nemo_overlap.node import checkpoints, retention
from nemo_overlap.node.going_back import REQUEST_FILE, GoBack, to_resume_from
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.findings import note, warning
from nemo_overlap.training import folder_lock

_FINISHED_FLAG = "FAULT_TOL_FINISHED_FLAG_FILE"  # NeMo-Run's script for ft_launcher requeues until this file exists


@dataclass(kw_only=True)
class ResumeByStep(nl.AutoResume):
    """Finds the newest checkpoint by its step, where NeMo goes by a file's time. Saved jobs name this class.

    Attributes:
        resume_step: go back to the checkpoint of this step, once.
        recipe: the digest of the factory's keys, which tells a new request to go back from a repeated one.
    """

    resume_step: int | None = None
    recipe: str | None = None

    def setup(self, trainer: Any, model: Any = None) -> None:
        try:
            super().setup(trainer, model)
        except BaseException:
            folder_lock.release(trainer)
            raise
        if not trainer.ckpt_path:
            return
        resumed = checkpoints.folder_of(trainer.ckpt_path)
        if (step := checkpoints.step_of(resumed)) is None:
            return
        if 0 <= trainer.max_steps <= step:
            _skip_training(trainer, step, resumed)
        elif request := self._request():
            trainer.callbacks.append(_NoteGoingBack(request, resumed))

    def _request(self) -> GoBack | None:
        node = Node.of_this_process()
        task = node.task.keys_digest if node else None
        return GoBack(self.resume_step, task, self.recipe) if self.resume_step else None

    def _find_trainer_ckpt_path(self) -> Path | None:
        folder = self.resume_from_directory or (AppState().log_dir and Path(AppState().log_dir, checkpoints.FOLDER))
        if folder and "://" not in str(folder):
            if found := to_resume_from(Path(folder), self._request()):
                return found.path
            if self.resume_ignore_no_checkpoint and any(Path(folder).glob(f"*{checkpoints.UNFINISHED}")):
                return None  # the first save was cut short. NeMo would refuse to start, before it deletes that one
        path: Path | None = super()._find_trainer_ckpt_path()
        return path


class _NoteGoingBack(Callback):
    """Notes that the run has gone back, once the checkpoint has loaded and the later ones are set aside."""

    def __init__(self, request: GoBack, resumed: Path) -> None:
        self._request, self._resumed = request, resumed
        self._noted = False

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        folder, step = self._resumed.parent, self._request.step
        if self._noted or not trainer.is_global_zero:
            return
        self._noted = True
        if self._request.was_granted(folder):
            message = (
                f"This job has gone back to step {step} before, so it goes on from step {trainer.global_step}. "
                f"To go back again with the same keys, delete {folder / REQUEST_FILE}."
            )
            logging.warning(f"nemo-overlap: {warning('already-went-back', message)}")
        else:
            retention.keep_for_good(self._resumed)  # where two histories part
            self._request.note_granted(folder)


def _skip_training(trainer: Any, step: int, checkpoint: Path) -> None:
    """Lets `llm.pretrain` return at once, so that a script goes on to whatever follows training."""
    if trainer.is_global_zero:
        way_on = "To train on, raise max_steps or tokens"
        if step == trainer.max_steps:
            finding = note("run-finished", f"The run has finished: {checkpoint} has all {step} steps. {way_on}.")
        else:
            message = f"max_steps={trainer.max_steps}, but the run is already at step {step}, so nothing is trained."
            finding = warning("run-finished", f"{message} {way_on}; to go back, set resume_step.")
        logging.warning(f"nemo-overlap: {finding}")
        if flag := os.environ.get(_FINISHED_FLAG):
            Path(flag).touch()
    folder_lock.release(trainer)
    trainer.fit = lambda *_, **__: None
