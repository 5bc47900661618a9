"""Records PyTorch profiler traces of chosen steps and ranks, for `nemo-overlap report`."""

import contextlib
import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback
from nemo.utils import AppState, logging
from torch.profiler import ProfilerActivity, profile, record_function

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.plan.findings import JobError, error, warning
from nemo_overlap.plan.parsing.values import expand_spans, spans

_DEFAULT_RANKS = 8  # a trace of a large model takes hundreds of MB for each rank


def run_folder(trainer: Any) -> Path:
    return Path(AppState().log_dir or trainer.default_root_dir)


class Profile(Callback):
    """Writes one gzipped trace for each rank and each run of consecutive steps, into `traces/` in the run's folder.

    Args:
        steps: such as "5", "5-7" or "5-7+100", counted from 1.
        ranks: global ranks in the same form. By default up to eight, spread evenly, so that each stage is seen.
    """

    def __init__(self, steps: str, ranks: str | None = None) -> None:
        self._steps = _numbers("profile_steps", steps)
        self._ranks = None if ranks is None else _numbers("profile_ranks", ranks)
        self._folder: Path | None = None  # stays None on a rank that does not record
        self._profiler: Any = None
        self._marker: Any = None
        self._first_step = 0

    def slows(self, step: int) -> bool:
        """Returns whether profiling slows this step: it is recorded, or it waits for the last one's trace."""
        return step in self._steps or step - 1 in self._steps

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        size = trainer.world_size
        ranks = self._ranks or {index * size // _DEFAULT_RANKS for index in range(_DEFAULT_RANKS)}
        folder = gather(run_folder(trainer))[0]  # NeMo may put a date in the folder's name on rank 0 only
        self._folder = folder / "traces" if trainer.global_rank in ranks else None
        if not trainer.is_global_zero:
            return
        if max(ranks) >= size:
            _warn("profile-out-of-range", f"profile_ranks names rank {max(ranks)}; this job has 0 to {size - 1}.")
        first, last = trainer.global_step + 1, trainer.max_steps
        if missed := [step for step in sorted(self._steps) if step < first or 0 <= last < step]:
            reach = f"steps {first} to {last}" if last >= 0 else f"from step {first}"
            _warn("profile-out-of-range", f"profile_steps names step {missed[0]}; this run trains {reach}.")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step + 1
        if self._folder is None or step not in self._steps:
            return
        if self._profiler is None:
            activities = [ProfilerActivity.CPU]
            if torch.cuda.is_available():
                activities.append(ProfilerActivity.CUDA)
            self._profiler = profile(activities=activities)
            self._first_step = step
            self._profiler.start()
        self._marker = record_function(f"ProfilerStep#{step}")  # the name that trace viewers look for
        self._marker.__enter__()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._end_step()
        if trainer.global_step + 1 not in self._steps:
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # after a CUDA error the profiler fails too, and would hide the cause
            self._end_step()
            self._save(trainer)

    def _end_step(self) -> None:
        if self._marker is not None:
            self._marker.__exit__(None, None, None)
            self._marker = None

    def _save(self, trainer: Any) -> None:
        if self._profiler is None or self._folder is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        last = max(self._first_step, trainer.global_step)
        path = self._folder / f"rank{trainer.global_rank}_steps{self._first_step}-{last}.json.gz"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                plain = Path(scratch, "trace.json")
                profiler.export_chrome_trace(str(plain))
                # PyTorch would compress at level 9, with all other ranks waiting.
                with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
                    shutil.copyfileobj(source, target)
        except OSError as problem:
            _warn("trace-not-written", f"Cannot write {path}: {problem.strerror}. Training goes on; check dir=.")


def _numbers(key: str, typed: str) -> set[int]:
    try:
        return set(expand_spans(spans(typed)))
    except ValueError as rule:
        raise JobError(error("bad-value", f"{key}={typed!r:.200}: {key} {rule}.")) from None


def _warn(code: str, message: str) -> None:
    logging.warning(f"nemo-overlap: {warning(code, message)}")
