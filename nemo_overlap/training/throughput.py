"""Measures steps on the host's clock, and logs their rate beside the plan's estimate."""

import json
import statistics
from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from nemo.utils import logging

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.estimate.flops import model_flops_per_token, peak_tflops
from nemo_overlap.plan.findings import warning
from nemo_overlap.plan.records.hardware import CPU, GPUS, Gpu, identify
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.run_files import OUTCOME_FILE, write_atomically
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import live_configs
from nemo_overlap.training.observe import read_job
from nemo_overlap.training.profiling import Profile, run_folder

_KEPT_STEPS = 1000
_RECENT_STEPS = 50


@dataclass
class _Tally:
    steps: int = 0
    seconds: float = 0.0
    samples: int = 0

    def add(self, seconds: float, samples: int) -> None:
        self.steps += 1
        self.seconds += seconds
        self.samples += samples


def rates(job: Job, gpu: Gpu, step_s: float, samples: float) -> dict[str, float]:
    """Of a step of so many samples. What cannot be known is left out."""
    known = {"step_s": step_s}
    if job.ragged_batches:
        return known
    known["tokens_per_s_per_gpu"] = tokens = samples * job.seq_length / (step_s * job.gpus)
    if job.model.is_standard_transformer and not job.adapters:
        known["tflops_per_gpu"] = tflops = tokens * model_flops_per_token(job.model, job.seq_length) / 1e12
        if peak := peak_tflops(job, gpu):
            known["mfu"] = tflops / peak
    return known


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
        self._job, self._gpu = _job_and_gpu(self._plan, trainer, pl_module)
        self._profiles = [each for each in trainer.callbacks if isinstance(each, Profile)]
        self._run, self._unlogged, self._uncompared = _Tally(), _Tally(), _Tally()
        self._recent_s: deque[float] = deque(maxlen=_KEPT_STEPS)
        self._steps_seen = self._samples = 0
        self._began, self._interrupted, self._warned = 0.0, True, False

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
            for tally in self._run, self._unlogged, self._uncompared:
                tally.add(seconds, self._samples)
            self._recent_s.append(seconds)
        if trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0:
            self._log_rates(trainer)
        if step % self._compare_every == 0:
            self._compare_ranks(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_rates(trainer)
        outcome = self._compare_ranks(trainer)
        if trainer.is_global_zero:
            too_short = f"no throughput, as no step came after the {self._warmup_steps} of warm-up, unprofiled."
            # Printed, since a rehearsal and many sites silence NeMo's INFO lines.
            print(f"nemo-overlap: {_summary(outcome, self.estimate()) if outcome else too_short}", flush=True)

    def recent_rates(self) -> dict[str, float]:
        """Returns this rank's rates over its last steps; nothing during the warm-up."""
        last_s = list(islice(reversed(self._recent_s), _RECENT_STEPS))
        return rates(self._job, self._gpu, statistics.fmean(last_s), self._samples) if last_s else {}

    def estimate(self) -> dict[str, float]:
        step = self._plan.predicted.step if self._plan else None
        return (
            {"step_s": step.step_s, "tokens_per_s_per_gpu": step.tokens_per_s_per_gpu, "mfu": step.mfu} if step else {}
        )

    def _log_rates(self, trainer: Any) -> None:
        tally, self._unlogged = self._unlogged, _Tally()
        if tally.steps:
            measured = rates(self._job, self._gpu, tally.seconds / tally.steps, tally.samples / tally.steps)
            _log(trainer, measured | {f"estimated_{name}": value for name, value in self.estimate().items()})

    def _compare_ranks(self, trainer: Any) -> dict[str, Any] | None:
        """Returns the outcome so far. It is collective, and every rank has counted the same steps."""
        run, lately, self._uncompared = self._run, self._uncompared, _Tally()
        if not run.steps:
            return None
        run_s, lately_s = _from_every_rank(trainer, [run.seconds / run.steps, lately.seconds / max(1, lately.steps)])
        if lately.steps:
            _log(trainer, {"mean_rank_step_s": statistics.fmean(lately_s), **_slowest(lately_s)})
        outcome = {
            "format": 1,
            "gpu": self._gpu.key,
            "gpus": self._job.gpus,
            "last_step": trainer.global_step,
            "measured_steps": run.steps,
            **rates(self._job, self._gpu, statistics.fmean(run_s), run.samples / run.steps),
            **_slowest(run_s),
            "recent_steps_s": list(self._recent_s),
        }
        if trainer.is_global_zero:
            self._write(trainer, outcome)
        return outcome

    def _write(self, trainer: Any, outcome: dict[str, Any]) -> None:
        path = run_folder(trainer) / OUTCOME_FILE
        try:
            write_atomically(path, json.dumps(outcome, indent=1))
        except OSError as problem:
            if not self._warned:
                message = f"Cannot write {path}: {problem.strerror}. Training goes on; check dir=."
                logging.warning(f"nemo-overlap: {warning('outcome-not-written', message)}")
            self._warned = True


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


def _from_every_rank(trainer: Any, values: list[float]) -> list[list[float]]:
    """A row for each value and a column for each rank. Gathering objects would unpickle once for each rank."""
    table = torch.zeros(len(values), trainer.world_size, dtype=torch.float64)
    table[:, trainer.global_rank] = torch.tensor(values, dtype=torch.float64)
    if trainer.world_size > 1:
        table = table.to(trainer.strategy.root_device)
        dist.all_reduce(table)
    rows: list[list[float]] = table.tolist()
    return rows


def _slowest(step_s: list[float]) -> dict[str, float]:
    return {"slowest_rank": step_s.index(max(step_s)), "slowest_rank_step_s": max(step_s)}


def _summary(outcome: dict[str, Any], estimate: dict[str, float]) -> str:
    device = "CPU rank" if outcome["gpu"] == CPU.key else "GPU"
    forms = {
        "step_s": "{:.3f} s a step",
        "tokens_per_s_per_gpu": f"{{:,.0f}} tokens/s a {device}",
        "tflops_per_gpu": f"{{:.3g}} TFLOPS a {device}",
        "mfu": "MFU {:.1%}",
    }

    def listed(values: dict[str, Any]) -> str:
        return ", ".join(form.format(values[name]) for name, form in forms.items() if name in values)

    slowest = f"slowest rank {outcome['slowest_rank']} at {outcome['slowest_rank_step_s']:.3f} s"
    line = f"throughput over {outcome['measured_steps']} steps after warm-up: {listed(outcome)}; {slowest}."
    return f"{line} The plan estimated {listed(estimate)}." if estimate else line
