"""Writes what `nemo-overlap status` reads, and the history that `nemo-overlap report` draws."""

import contextlib
import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from megatron.core import parallel_state

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.mcore.step_times import StepTimes
from nemo_overlap.node import history
from nemo_overlap.node.attempts import HEARTBEAT_S, Attempt, Failure, Places, Progress, begin_attempt
from nemo_overlap.node.failure_kinds import VICTIMS, kind_of
from nemo_overlap.node.probe import node_name
from nemo_overlap.plan.findings import Finding, warning

_BETWEEN_WRITES_S = 2
_LAST_WRITE_S = 10
_VICTIM_WAITS_S = 3
_TRACEBACK_CHARACTERS = 20_000


class StatusKeeper:
    """Keeps the run's progress in its folder, and has each rank that fails leave a note.

    While all is well only rank 0 writes, from a thread, so a slow file system does not hold up a step. Nothing that
    goes wrong here ends training.
    """

    def __init__(self, warn: Callable[[Finding], None]) -> None:
        self._attempt: Attempt | None = None
        self._writer: _Writer | None = None  # on rank 0
        self._step_began: float | None = None
        self._step_s: float | None = None
        self._warn, self._warned = warn, False

    def begin(self, folder: Path, saves: bool, version: str = "") -> None:
        """Starts an attempt. Only rank 0 calls it."""
        with self._harmless():
            self._attempt, progress = begin_attempt(folder, psutil.Process().create_time(), saves, version)
            self._writer = _Writer(self._attempt, progress, self._harmless)

    def meet(self) -> None:
        """Tells all ranks of the attempt, and notes where each is. Collective over all ranks."""
        told = gather((self._attempt and self._attempt.folder, *_place()))
        folders, nodes, pp, dp, cp, tp = map(list, zip(*told, strict=True))
        self._attempt = folders[0] and Attempt(folders[0])
        if self._writer and self._attempt:
            with self._harmless():
                are_tasks = os.environ.get("SLURM_NTASKS") == str(len(nodes))
                self._attempt.write(Places(nodes, pp, dp, cp, tp, are_tasks))

    def train_from(self, step: int, max_steps: int | None) -> None:
        if self._writer:
            self._writer.progress.resume_at(step)
            self._writer.progress.max_steps = max_steps
            self._writer.wake()

    def start_step(self) -> None:
        self._step_began = time.monotonic()

    def note_save(self, step: int) -> None:
        self._stop_the_clock()  # an earlier callback may save before we hear that the step has ended
        if self._writer:
            self._writer.unwritten.append(history.Entry(step, saved=True))

    def _stop_the_clock(self) -> None:
        if self._writer and self._step_began is not None:
            self._step_s = time.monotonic() - self._step_began
            self._writer.progress.training_s += self._step_s
            self._writer.progress.timed_steps += 1
        self._step_began = None

    def end_step(self, step: int, loss: Any, times: StepTimes | None) -> None:
        self._stop_the_clock()
        if self._writer:
            with self._harmless():
                _note_step(self._writer.progress, step, loss, times)
                self._writer.unwritten.append(_entry(self._writer.progress, self._step_s))
            self._writer.wake()

    def end(self, cut_short: bool) -> None:
        if self._writer:
            self._writer.progress.ending = "stopped" if cut_short else "finished"
            self._writer.stop()
        self._attempt = self._writer = None

    def fail(self, exception: BaseException, rank: int, step: int) -> None:
        kind = None
        if self._attempt:
            with self._harmless():
                kind = kind_of(exception, rank)
                self._attempt.note_failure(rank, kind, _failure(exception, step))
        if self._writer:
            self._writer.stop()
        self._attempt = self._writer = None
        if kind in VICTIMS:
            # The first rank to exit is blamed by the launcher, which then kills those that are yet to leave a note.
            time.sleep(_VICTIM_WAITS_S)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            if not self._warned:
                message = f"`nemo-overlap status` may be out of date: {problem}. Training goes on; check dir=."
                self._warn(warning("status-not-written", message))
            self._warned = True


class _Writer:
    """Writes the progress soon after each step, and now and then between steps, to show that the job is alive."""

    def __init__(self, attempt: Attempt, progress: Progress, harmless: Any) -> None:
        self.progress = progress
        self.unwritten: deque[history.Entry] = deque()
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
            with self._harmless():
                if entries := [self.unwritten.popleft() for _ in range(len(self.unwritten))]:
                    history.append(self._attempt.history, entries)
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


def _note_step(progress: Progress, step: int, logged: Any, times: StepTimes | None) -> None:
    progress.step, progress.last_step_at = step, time.time()
    if times and (measured := times.recent_rates()):
        planned = times.estimate()
        progress.step_s, progress.planned_step_s = measured["step_s"], planned.get("step_s")
        progress.tokens_per_s_per_gpu = measured.get("tokens_per_s_per_gpu")
        progress.planned_tokens_per_s_per_gpu = planned.get("tokens_per_s_per_gpu")
    if logged is not None:
        loss = float(logged)  # Megatron has just read the gradient norm, so this waits for next to nothing
        progress.loss = loss if math.isfinite(loss) else None
        progress.nan_since = None if math.isfinite(loss) else progress.nan_since or step


def _entry(progress: Progress, step_s: float | None) -> history.Entry:
    return history.Entry(
        progress.step,
        loss=progress.loss,
        not_finite=progress.nan_since is not None,
        step_s=step_s and round(step_s, 4),
        gpu_gib=round(torch.cuda.max_memory_allocated() / 1024**3, 3) or None,
        host_gib=round(psutil.Process().memory_info().rss / 1024**3, 3),
    )


def _failure(exception: BaseException, step: int) -> Failure:
    first_line = next(iter(str(exception).strip().splitlines()), "")
    message = f"{type(exception).__name__}: {first_line:.500}".removesuffix(": ")
    return Failure(message, step, "".join(traceback.format_exception(exception))[-_TRACEBACK_CHARACTERS:])
