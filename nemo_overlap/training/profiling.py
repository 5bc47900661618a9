"""The callback that records profiler traces, for `nemo-overlap report`."""

from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Callback
from nemo.utils import AppState, logging

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.mcore.tracer import Tracer
from nemo_overlap.plan.findings import Finding


def run_folder(trainer: Any) -> Path:
    return Path(AppState().log_dir or trainer.default_root_dir)


def log_warning(finding: Finding) -> None:
    logging.warning(f"nemo-overlap: {finding}")


class Profile(Callback):
    """Writes one gzipped trace for each rank and each run of consecutive steps, into `traces/` in the run's folder.

    Args:
        steps: such as "5", "5-7" or "5-7+100", counted from 1.
        ranks: global ranks in the same form. By default up to eight, spread evenly, so that each stage is seen.
    """

    def __init__(self, steps: str, ranks: str | None = None) -> None:
        self._tracer = Tracer(steps, ranks, log_warning)

    def slows(self, step: int) -> bool:
        return self._tracer.slows(step)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        folder = gather(run_folder(trainer))[0]  # NeMo may put a date in the folder's name on rank 0 only
        self._tracer.begin(folder, trainer.global_rank, trainer.world_size, trainer.global_step + 1, trainer.max_steps)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._tracer.start_step(trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tracer.end_step(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._tracer.save(trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._tracer.save_after_failure(trainer.global_step)
