"""The callback that writes what `nemo-overlap status` reads."""

from typing import Any

from lightning.pytorch.callbacks import Callback
from nemo.utils import AppState

from nemo_overlap.mcore.status_keeper import StatusKeeper
from nemo_overlap.training.profiling import log_warning, run_folder
from nemo_overlap.training.throughput import Throughput


class RunStatus(Callback):
    """Keeps the run's progress in its folder, and has each rank that fails leave a note. See docs/status.md."""

    def __init__(self) -> None:
        self._keeper = StatusKeeper(log_warning)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._keeper = StatusKeeper(log_warning)
        if stage != "fit":
            return
        if trainer.is_global_zero:
            folder, version = run_folder(trainer).absolute(), str(AppState().version or "")
            self._keeper.begin(folder.parent if version else folder, trainer.checkpoint_callback is not None, version)
        self._keeper.meet()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._keeper.train_from(trainer.global_step, trainer.max_steps if trainer.max_steps > 0 else None)

    def on_train_batch_start(self, *_: Any) -> None:
        self._keeper.start_step()

    def on_save_checkpoint(self, trainer: Any, *_: Any) -> None:
        self._keeper.note_save(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        times = next((each.times for each in trainer.callbacks if isinstance(each, Throughput)), None)
        self._keeper.end_step(trainer.global_step, trainer.callback_metrics.get("reduced_train_loss"), times)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Only now is the last checkpoint whole."""
        self._keeper.end(trainer.global_step < trainer.max_steps if trainer.max_steps > 0 else trainer.should_stop)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._keeper.fail(exception, trainer.global_rank, trainer.global_step)
