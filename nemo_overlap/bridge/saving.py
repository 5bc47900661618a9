"""Makes Bridge's saves safe for a run that Slurm may stop at any time."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.bridge.training import checkpointing
from megatron.bridge.training.callbacks import Callback

from nemo_overlap.node import lock
from nemo_overlap.node.checkpoints import (
    BRIDGES_LATEST_STATE,
    BRIDGES_LATEST_STEP,
    BRIDGES_STATE,
    Checkpoint,
    checkpoints_in,
    has_bridges_config,
)
from nemo_overlap.node.going_back import SET_ASIDE
from nemo_overlap.plan.findings import Finding, note, warning
from nemo_overlap.run_files import DEADLINE_VARIABLE

_DELETING = "deleting_"  # before a checkpoint's name, so that neither we nor Bridge count it


def put_in_order(folder: Path) -> list[Finding]:
    """Has Bridge resume from the newest whole checkpoint, as we have planned, and count only whole ones."""
    for half_deleted in folder.glob(f"{_DELETING}iter_*"):
        shutil.rmtree(half_deleted, ignore_errors=True)
    whole = checkpoints_in(folder)
    return [*_mark_as_latest(folder, whole[-1] if whole else None), *_set_aside_all_but(folder, whole)]


def _mark_as_latest(folder: Path, checkpoint: Checkpoint | None) -> list[Finding]:
    """Bridge's markers may name a checkpoint whose last file was never written, or one that the user has removed."""
    step, state = folder / BRIDGES_LATEST_STEP, folder / BRIDGES_LATEST_STATE
    wanted = {
        step: str(checkpoint.step).encode() if checkpoint else None,
        state: _content(checkpoint.path / BRIDGES_STATE) if checkpoint else None,  # Megatron-LM saves none
    }
    if not (wrong := {path: content for path, content in wanted.items() if _content(path) != content}):
        return []
    for path, content in wrong.items():
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
    start = f"goes on from {checkpoint.path.name}" if checkpoint else "starts anew, because it has none"
    message = f"Bridge's markers in {folder} did not name the newest whole checkpoint. The run {start}."
    return [note("latest-corrected", message)]


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _set_aside_all_but(folder: Path, counted: list[Checkpoint]) -> Iterator[Finding]:
    """Bridge keeps the highest steps, whole or not, so any other folder could displace every one that counts."""
    others = sorted(set(folder.glob("iter_*")) - {checkpoint.path for checkpoint in counted})
    later = [path for path in others if has_bridges_config(path)]
    if unfinished := [path for path in others if path not in later]:
        aside = _set_aside(unfinished, folder, "unfinished_")
        yield note(
            "unfinished-set-aside", f"Bridge has not marked {_names(unfinished)} as whole. You may delete {aside}."
        )
    if later:
        aside = _set_aside(later, folder, "later_")
        yield warning(
            "later-set-aside",
            f"The run does not go on from {_names(later)}, because {BRIDGES_LATEST_STEP} names an earlier step. "
            f"Nothing is lost: see {aside}. To go on from there, stop the job, move the checkpoint back under its "
            f"old name, and delete {folder / BRIDGES_LATEST_STEP}.",
        )


def _set_aside(paths: list[Path], folder: Path, prefix: str) -> Path:
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=prefix, dir=folder / SET_ASIDE))
    for path in paths:
        path.rename(aside / f"was_{path.name}")  # Bridge looks for that name in subfolders too
    return aside


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths)


def _write_at_once(write: Callable[[str], None], path: str) -> None:
    write(unfinished := f"{path}.unfinished")
    Path(unfinished).replace(path)


def rename_before_deleting() -> None:
    """Bridge deletes an old checkpoint in place, so what a kill leaves of it would pass for a whole one."""

    def rmtree(checkpoint: str | Path) -> None:
        path = Path(checkpoint)
        shutil.rmtree(path.rename(path.with_name(_DELETING + path.name)))

    checkpointing.shutil = SimpleNamespace(**vars(shutil) | {"rmtree": rmtree})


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
        config = context.state.cfg  # its file tells that a checkpoint is whole
        config.to_yaml = partial(_write_at_once, config.to_yaml)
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
