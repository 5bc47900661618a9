"""Records PyTorch profiler traces of chosen steps and ranks, for `nemo-overlap report`."""

import contextlib
import gzip
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.plan.parsing.values import expand_spans, spans

_DEFAULT_RANKS = 8  # a trace of a large model takes hundreds of MB for each rank


class Tracer:
    """Takes the values of `profile_steps` and `profile_ranks`. Steps count from 1."""

    def __init__(self, steps: str, ranks: str | None, warn: Callable[[Finding], None]) -> None:
        self._steps = _numbers("profile_steps", steps)
        self._ranks = None if ranks is None else _numbers("profile_ranks", ranks)
        self._folder: Path | None = None  # stays None on a rank that does not record
        self._profiler: Any = None
        self._marker: Any = None
        self._first_step = self._rank = 0
        self._warn = warn

    def slows(self, step: int) -> bool:
        """Returns whether profiling slows this step: it is recorded, or it waits for the last one's trace."""
        return step in self._steps or step - 1 in self._steps

    def begin(self, folder: Path, rank: int, size: int, first: int, last: int) -> None:
        """Takes the steps that this job will train; `last` is negative where that is open."""
        self._rank = rank
        ranks = self._ranks or {index * size // _DEFAULT_RANKS for index in range(_DEFAULT_RANKS)}
        self._folder = folder / "traces" if rank in ranks else None
        if rank:
            return
        if max(ranks) >= size:
            self._warn(
                warning("profile-out-of-range", f"profile_ranks names rank {max(ranks)}; this job has 0 to {size - 1}.")
            )
        if missed := [step for step in sorted(self._steps) if step < first or 0 <= last < step]:
            reach = f"steps {first} to {last}" if last >= 0 else f"from step {first}"
            self._warn(
                warning("profile-out-of-range", f"profile_steps names step {missed[0]}; this run trains {reach}.")
            )

    def start_step(self, step: int) -> None:
        if self._folder is None or step not in self._steps:
            return
        if self._profiler is None:
            activities = [ProfilerActivity.CPU]
            if torch.cuda.is_available() and ProfilerActivity.CUDA in supported_activities():
                activities.append(ProfilerActivity.CUDA)
            self._profiler = profile(activities=activities)
            self._first_step = step
            self._profiler.start()
        self._marker = record_function(f"ProfilerStep#{step}")  # the name that trace viewers look for
        self._marker.__enter__()

    def end_step(self, step: int) -> None:
        self._close_marker()
        if step + 1 not in self._steps:
            self.save(step)

    def save_after_failure(self, step: int) -> None:
        with contextlib.suppress(RuntimeError):  # after a CUDA error the profiler fails too, and would hide the cause
            self._close_marker()
            self.save(step)

    def _close_marker(self) -> None:
        if self._marker is not None:
            self._marker.__exit__(None, None, None)
            self._marker = None

    def save(self, step: int) -> None:
        if self._profiler is None or self._folder is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        last = max(self._first_step, step)
        path = self._folder / f"rank{self._rank}_steps{self._first_step}-{last}.json.gz"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                plain = Path(scratch, "trace.json")
                profiler.export_chrome_trace(str(plain))
                # PyTorch would compress at level 9, with all other ranks waiting.
                with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
                    shutil.copyfileobj(source, target)
        except OSError as problem:
            self._warn(
                warning("trace-not-written", f"Cannot write {path}: {problem.strerror}. Training goes on; check dir=.")
            )


def _numbers(key: str, typed: str) -> set[int]:
    try:
        return set(expand_spans(spans(typed)))
    except ValueError as rule:
        raise JobError(error("bad-value", f"{key}={typed!r:.200}: {key} {rule}.")) from None
