"""Writes what `nemo-overlap status` reads."""

import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil
from lightning.pytorch.callbacks import Callback
from megatron.core import parallel_state
from nemo.utils import AppState, logging

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.node.attempts import HEARTBEAT_S, Attempt, Failure, Places, Progress, begin_attempt
from nemo_overlap.node.failure_kinds import VICTIMS, kind_of
from nemo_overlap.node.probe import node_name
from nemo_overlap.plan.findings import warning
from nemo_overlap.training.profiling import run_folder
from nemo_overlap.training.throughput import Throughput

_BETWEEN_WRITES_S = 2
_LAST_WRITE_S = 10
_VICTIM_WAITS_S = 3
_TRACEBACK_CHARACTERS = 20_000


class RunStatus(Callback):
    """Keeps the run's progress in its folder, and has each rank that fails leave a note. See docs/status.md.

    While all is well only rank 0 writes, from a thread, so a slow file system does not hold up a step. Nothing that
    goes wrong here ends training.
    """

    def __init__(self) -> None:
        self._attempt: Attempt | None = None
        self._writer: _Writer | None = None  # on rank 0
        self._step_began: float | None = None
        self._warned = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._attempt = self._writer = None
        if stage != "fit":
            return
        if trainer.is_global_zero:
            with self._harmless():
                self._begin(trainer)
        told = gather((self._attempt and self._attempt.folder, *_place()))
        folders, nodes, pp, dp, cp, tp = map(list, zip(*told, strict=True))
        self._attempt = folders[0] and Attempt(folders[0])
        if self._writer and self._attempt:
            with self._harmless():
                are_tasks = os.environ.get("SLURM_NTASKS") == str(len(nodes))
                self._attempt.write(Places(nodes, pp, dp, cp, tp, are_tasks))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._writer:
            self._writer.progress.resume_at(trainer.global_step)
            self._writer.progress.max_steps = trainer.max_steps if trainer.max_steps > 0 else None
            self._writer.wake()

    def on_train_batch_start(self, *_: Any) -> None:
        self._step_began = time.monotonic()

    def on_save_checkpoint(self, *_: Any) -> None:
        self._stop_the_clock()  # an earlier callback may save before we hear that the step has ended

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._stop_the_clock()
        if self._writer:
            with self._harmless():
                _note_step(self._writer.progress, trainer)
            self._writer.wake()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Only now is the last checkpoint whole."""
        if self._writer:
            cut_short = trainer.global_step < trainer.max_steps if trainer.max_steps > 0 else trainer.should_stop
            self._writer.progress.ending = "stopped" if cut_short else "finished"
            self._writer.stop()
        self._attempt = self._writer = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        kind = None
        if self._attempt:
            with self._harmless():
                kind = kind_of(exception, trainer.global_rank)
                self._attempt.note_failure(trainer.global_rank, kind, _failure(exception, trainer.global_step))
        if self._writer:
            self._writer.stop()
        self._attempt = self._writer = None
        if kind in VICTIMS:
            # The first rank to exit is blamed by the launcher, which then kills those that are yet to leave a note.
            time.sleep(_VICTIM_WAITS_S)

    def _begin(self, trainer: Any) -> None:
        folder, version = run_folder(trainer).absolute(), str(AppState().version or "")
        started, saves = psutil.Process().create_time(), trainer.checkpoint_callback is not None
        self._attempt, progress = begin_attempt(folder.parent if version else folder, started, saves, version)
        self._writer = _Writer(self._attempt, progress, self._harmless)

    def _stop_the_clock(self) -> None:
        if self._writer and self._step_began is not None:
            self._writer.progress.training_s += time.monotonic() - self._step_began
            self._writer.progress.timed_steps += 1
        self._step_began = None

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            if not self._warned:
                message = f"`nemo-overlap status` may be out of date: {problem}. Training goes on; check dir=."
                logging.warning(f"nemo-overlap: {warning('status-not-written', message)}")
            self._warned = True


class _Writer:
    """Writes the progress soon after each step, and now and then between steps, to show that the job is alive."""

    def __init__(self, attempt: Attempt, progress: Progress, harmless: Any) -> None:
        self.progress = progress
        self._attempt, self._harmless = attempt, harmless
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="nemo-overlap status", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()
        self._thread.join(_LAST_WRITE_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._woken.wait(HEARTBEAT_S)
            self._woken.clear()
            is_last = self._stopped.is_set()
            with self._harmless():
                self._attempt.write(replace(self.progress, updated=time.time()))
            if self._stopped.wait(_BETWEEN_WRITES_S):
                self._woken.set()


def _place() -> tuple[str, int, int, int, int]:
    """Returns this rank's values in the order of `Places`."""
    if not parallel_state.model_parallel_is_initialized():
        return node_name(), 0, 0, 0, 0
    return (
        node_name(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
        parallel_state.get_context_parallel_rank(),
        parallel_state.get_tensor_model_parallel_rank(),
    )


def _note_step(progress: Progress, trainer: Any) -> None:
    progress.step, progress.last_step_at = trainer.global_step, time.time()
    for throughput in (each for each in trainer.callbacks if isinstance(each, Throughput)):
        if measured := throughput.recent_rates():
            planned = throughput.estimate()
            progress.step_s, progress.planned_step_s = measured["step_s"], planned.get("step_s")
            progress.tokens_per_s_per_gpu = measured.get("tokens_per_s_per_gpu")
            progress.planned_tokens_per_s_per_gpu = planned.get("tokens_per_s_per_gpu")
    if (logged := trainer.callback_metrics.get("reduced_train_loss")) is not None:
        loss = float(logged)  # Megatron has just read the gradient norm, so this waits for next to nothing
        progress.loss = loss if math.isfinite(loss) else None
        progress.nan_since = None if math.isfinite(loss) else progress.nan_since or trainer.global_step


def _failure(exception: BaseException, step: int) -> Failure:
    first_line = next(iter(str(exception).strip().splitlines()), "")
    message = f"{type(exception).__name__}: {first_line:.500}".removesuffix(": ")
    return Failure(message, step, "".join(traceback.format_exception(exception))[-_TRACEBACK_CHARACTERS:])
