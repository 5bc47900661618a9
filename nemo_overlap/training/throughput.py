"""Measures steps on the host's clock, and logs their rate beside the plan's estimate."""

import json
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback
from megatron.core.num_microbatches_calculator import get_current_global_batch_size

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.step_times import StepTimes
from nemo_overlap.plan.records.hardware import CPU, GPUS, Gpu, identify
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import live_configs
from nemo_overlap.training.observe import read_job
from nemo_overlap.training.profiling import Profile, log_warning, run_folder


class Throughput(Callback):
    """Logs step time, tokens/s/GPU, TFLOPS and MFU, and leaves them in the run's folder. See docs/report.md.

    A step is timed from the end of the one before. Megatron reads the gradient norm in every step, so the host cannot
    run ahead of the GPU from step to step, and no synchronisation of ours is needed.

    Args:
        warmup_steps: left out after each start, while kernels compile and the allocator grows.
        compare_every: steps between two exchanges of step times among the ranks, which is our only collective.
    """

    def __init__(self, warmup_steps: int = 3, compare_every: int = 100) -> None:
        self._warmup_steps = warmup_steps
        self._compare_every = max(1, compare_every)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        plans = [each.plan for each in trainer.callbacks if isinstance(each, CommOverlapCallback) and each.plan]
        self._plan: Plan | None = plans[0] if plans else None
        if self._plan:  # no later: Lightning saves the hyperparameters next, and TensorBoard's file is written once
            for logger in trainer.loggers:
                logger.log_hyperparams(_hyperparameters(self._plan))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        estimated = self._plan.predicted.step if self._plan else None
        self.times = StepTimes(*_job_and_gpu(self._plan, trainer, pl_module), estimated, log_warning)
        self._profiles = [each for each in trainer.callbacks if isinstance(each, Profile)]
        self._steps_seen = self._samples = 0
        self._began, self._interrupted = 0.0, True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._interrupted = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._interrupted = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._samples = get_current_global_batch_size()  # it grows during a ramp-up
        if self._interrupted:
            self._began, self._interrupted = perf_counter(), False

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now, step = perf_counter(), trainer.global_step
        seconds, self._began = now - self._began, now
        self._steps_seen += 1
        if self._steps_seen > self._warmup_steps and not any(each.slows(step) for each in self._profiles):
            self.times.add(seconds, self._samples)
        if trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0:
            self._log_rates(trainer)
        if step % self._compare_every == 0:
            self._compare_ranks(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_rates(trainer)
        outcome = self._compare_ranks(trainer)
        if trainer.is_global_zero:
            self.times.print_summary(outcome, self._warmup_steps)

    def _log_rates(self, trainer: Any) -> None:
        if values := self.times.since_last_logged():
            _log(trainer, values)

    def _compare_ranks(self, trainer: Any) -> dict[str, Any]:
        where = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        outcome, lately = self.times.compare_ranks(trainer.global_step, *where)
        if lately:
            _log(trainer, lately)
        if outcome and trainer.is_global_zero:
            self.times.write(outcome, run_folder(trainer))
        return outcome


def _job_and_gpu(plan: Plan | None, trainer: Any, model: Any) -> tuple[Job, Gpu]:
    if plan:
        return plan.job, GPUS.get(plan.gpu) or replace(CPU, key=plan.gpu)  # a row that claims no peak
    adapters = get(model, "model_transform")
    job = read_job(live_configs(trainer, model), trainer.num_nodes, trainer.num_devices, adapters)
    if trainer.strategy.root_device.type != "cuda":
        return job, CPU
    device = torch.cuda.get_device_properties(trainer.strategy.root_device)
    return job, identify(device.name, (device.major, device.minor), device.total_memory // 1024**2)


def _hyperparameters(plan: Plan) -> dict[str, Any]:
    """Flattens the plan to scalars, which every logger takes."""
    values = {f"{section}/{name}": value for section, rows in plan.sections().items() for name, value in rows.items()}
    values |= {"recipe": plan.job.recipe, "gpu": plan.gpu, "fingerprint": plan.fingerprint}
    return {
        f"overlap/{name}": value if isinstance(value, int | float | str) else json.dumps(value, default=str)
        for name, value in values.items()
    }


def _log(trainer: Any, values: dict[str, float]) -> None:
    # Not `LightningModule.log`, which would copy each number to the GPU and back. NeMo's curves count from 0.
    for logger in trainer.loggers:
        logger.log_metrics({f"overlap/{name}": value for name, value in values.items()}, trainer.global_step - 1)
