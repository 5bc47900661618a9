"""Makes Bridge's saves safe for a run that Slurm may stop at any time."""

import logging
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from megatron.bridge.training.callbacks import Callback

from nemo_overlap.node import lock
from nemo_overlap.node.checkpoints import (
    BRIDGES_LATEST_STATE,
    BRIDGES_LATEST_STEP,
    BRIDGES_STATE,
    Checkpoint,
    checkpoints_in,
)
from nemo_overlap.node.going_back import SET_ASIDE
from nemo_overlap.plan.findings import Finding, note
from nemo_overlap.run_files import DEADLINE_VARIABLE, write_atomically


def set_aside_unfinished(folder: Path) -> list[Finding]:
    """Bridge keeps the highest steps, whole or not, so what a killed save has left could displace every whole one."""
    whole = checkpoints_in(folder)
    if not (others := set(folder.glob("iter_*")) - {checkpoint.path for checkpoint in whole}):
        return []
    _mark_as_latest(folder, whole[-1] if whole else None)  # first, so that it is done again if we are killed too
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix="unfinished_", dir=folder / SET_ASIDE))
    for path in others:
        path.rename(aside / f"was_{path.name}")  # Bridge looks for that name in subfolders too
    names = ", ".join(sorted(path.name for path in others))
    return [note("unfinished-set-aside", f"Bridge has not marked {names} as whole. You may delete {aside}.")]


def _mark_as_latest(folder: Path, checkpoint: Checkpoint | None) -> None:
    """Bridge calls a checkpoint the latest before it has written that checkpoint's last file."""
    (folder / BRIDGES_LATEST_STATE).unlink(missing_ok=True)
    if checkpoint is None:
        (folder / BRIDGES_LATEST_STEP).unlink(missing_ok=True)
        return
    write_atomically(folder / BRIDGES_LATEST_STEP, str(checkpoint.step))
    if (checkpoint.path / BRIDGES_STATE).exists():  # one of Megatron-LM's has none
        shutil.copy(checkpoint.path / BRIDGES_STATE, folder / BRIDGES_LATEST_STATE)


def hide_clean_stops() -> None:
    """Bridge stops after a save by exiting with 0, and then logs that on each rank as a failure, with a traceback."""

    def is_a_failure(record: logging.LogRecord) -> bool:
        problem = record.exc_info[1] if record.exc_info else None
        return not (isinstance(problem, SystemExit) and not problem.code)

    logging.getLogger("megatron.bridge.training.pretrain").addFilter(is_a_failure)


class SaveInTime(Callback):
    """Has Bridge save and stop `lead_s` before Slurm's time limit, and never in a folder that another job has taken."""

    def __init__(self, lead_s: int, held: lock.Lock | None) -> None:
        self._lead_s, self._held, self._step_began = lead_s, held, 0.0

    def on_train_start(self, context: Any) -> None:
        handler = context.state.signal_handler
        if handler.original_handler is None:  # Bridge 0.5 never installs it, so SIGTERM would end the job unsaved
            handler.__enter__()

    def on_train_step_start(self, context: Any) -> None:
        self._step_began = time.time()

    def on_train_step_end(self, context: Any) -> None:
        state, deadline = context.state, os.environ.get(DEADLINE_VARIABLE, "")
        if deadline.isdecimal():
            last_start = int(deadline) - self._lead_s - (time.time() - self._step_began)
            state.cfg.train.exit_duration_in_mins = max(1e-9, (last_start - state.start_time) / 60)  # 0 is no limit
        if self._held and (state.train_state.step + 1) % state.cfg.checkpoint.save_interval == 0:
            self._held.require_held()
