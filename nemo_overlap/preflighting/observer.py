"""The callback that shortens a preflight's steps, ends it after two, and notes what the rank does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import Callback

from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting.short_step import STEPS, fewest_micro_batches, micro_batches_for_peak
from nemo_overlap.preflighting.tracing import Tracing
from nemo_overlap.training.callback import CommOverlapCallback


class Observer(Callback):
    """Shortens a rank's steps, and notes what it does in them.

    `report` ends the process, with the exception that it is given or else with the trace.
    """

    def __init__(
        self, plan: Plan, steps: bool, tracing: Tracing, report: Callable[[BaseException | None], None]
    ) -> None:
        self._plan, self._steps, self._report = plan, steps, report
        self._tracing, self._trace = tracing, tracing.so_far
        self._callbacks: list[Any] = []

    def findings(self) -> list[Finding]:
        """Returns what the trainer's own plan warns of, with the real configs before it."""
        plans = [each.plan for each in self._callbacks if isinstance(each, CommOverlapCallback) and each.plan]
        known = {finding.code for finding in self._plan.findings}
        return [f for plan in plans for f in plan.findings if f.level == "warning" and f.code not in known]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._callbacks = trainer.callbacks
        self._tracing.note_model(trainer.global_rank, [chunk.module for chunk in trainer.strategy.megatron_parallel])
        self._shorten_steps(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._steps:
            self._report(None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.val_check_batch = STEPS  # also where Lightning had to see another interval

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if not self._steps:
            self._report(None)
        self._tracing.start_step(list(trainer.strategy.megatron_parallel))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._tracing.end_step(self._plan.layout.cuda_graphs and trainer.global_step == 1)
        trainer.should_stop = trainer.global_step >= STEPS

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._trace.validated = not trainer.sanity_checking

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._trace.saved = True

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._report(exception)  # Lightning's teardown could fail too, and hide it

    def _shorten_steps(self, trainer: Any) -> None:
        sampler, plan = trainer.strategy.data_sampler, self._plan
        full_length = sampler.on_megatron_step_start
        for_peak = micro_batches_for_peak(plan, self._trace.stage)
        # Graphs are captured in the order of the first step, which every later one must repeat.
        otherwise = for_peak if plan.layout.cuda_graphs else fewest_micro_batches(plan)
        # NeMo has turned these two into counts of micro-batches.
        if trainer.limit_val_batches:
            trainer.limit_val_batches = otherwise
        if trainer.num_sanity_val_steps:
            trainer.num_sanity_val_steps = otherwise

        def shortened(step: Any) -> Any:
            count = for_peak if trainer.training and trainer.global_step > 0 else otherwise
            if trainer.training:
                self._trace.micro_batches = count
            return replace(full_length(step), num_microbatches=count)

        sampler.on_megatron_step_start = shortened
