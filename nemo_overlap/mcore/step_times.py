"""Turns the times of steps into rates, compares the ranks, and leaves the outcome in the run's folder."""

import json
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nemo_overlap.plan.estimate.flops import model_flops_per_token, peak_tflops
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.estimate import StepTime
from nemo_overlap.plan.records.hardware import CPU, Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.run_files import OUTCOME_FILE, write_atomically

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


class StepTimes:
    """The steps of one rank, after its warm-up. `estimated` is the plan's step."""

    def __init__(self, job: Job, gpu: Gpu, estimated: StepTime | None, warn: Callable[[Finding], None]) -> None:
        self._job, self._gpu, self._estimated, self._warn = job, gpu, estimated, warn
        self._run, self._unlogged, self._uncompared = _Tally(), _Tally(), _Tally()
        self._recent_s: deque[float] = deque(maxlen=_KEPT_STEPS)
        self._samples, self._warned = 0, False

    def add(self, seconds: float, samples: int) -> None:
        for tally in self._run, self._unlogged, self._uncompared:
            tally.add(seconds, samples)
        self._recent_s.append(seconds)
        self._samples = samples

    def recent_rates(self) -> dict[str, float]:
        """Returns this rank's rates over its last steps; nothing during the warm-up."""
        last_s = list(islice(reversed(self._recent_s), _RECENT_STEPS))
        return rates(self._job, self._gpu, statistics.fmean(last_s), self._samples) if last_s else {}

    def estimate(self) -> dict[str, float]:
        if not (step := self._estimated):
            return {}
        return {"step_s": step.step_s, "tokens_per_s_per_gpu": step.tokens_per_s_per_gpu, "mfu": step.mfu}

    def since_last_logged(self) -> dict[str, float]:
        tally, self._unlogged = self._unlogged, _Tally()
        if not tally.steps:
            return {}
        measured = rates(self._job, self._gpu, tally.seconds / tally.steps, tally.samples / tally.steps)
        return measured | {f"estimated_{name}": value for name, value in self.estimate().items()}

    def compare_ranks(self, step: int, rank: int, ranks: int, device: Any) -> tuple[dict[str, Any], dict[str, float]]:
        """Returns the outcome so far, and how the ranks compare since the last call.

        It is collective, and every rank has counted the same steps.
        """
        run, lately, self._uncompared = self._run, self._uncompared, _Tally()
        if not run.steps:
            return {}, {}
        own = [run.seconds / run.steps, lately.seconds / max(1, lately.steps)]
        run_s, lately_s = _from_every_rank(own, rank, ranks, device)
        outcome = {
            "format": 1,
            "gpu": self._gpu.key,
            "gpus": self._job.gpus,
            "last_step": step,
            "measured_steps": run.steps,
            **rates(self._job, self._gpu, statistics.fmean(run_s), run.samples / run.steps),
            **_slowest(run_s),
            "recent_steps_s": list(self._recent_s),
        }
        return outcome, {"mean_rank_step_s": statistics.fmean(lately_s), **_slowest(lately_s)} if lately.steps else {}

    def write(self, outcome: dict[str, Any], folder: Path) -> None:
        path = folder / OUTCOME_FILE
        try:
            write_atomically(path, json.dumps(outcome, indent=1))
        except OSError as problem:
            if not self._warned:
                message = f"Cannot write {path}: {problem.strerror}. Training goes on; check dir=."
                self._warn(warning("outcome-not-written", message))
            self._warned = True

    def print_summary(self, outcome: dict[str, Any], warmup_steps: int) -> None:
        """Prints it, since a rehearsal and many sites silence the framework's INFO lines."""
        too_short = f"no throughput, as no step came after the {warmup_steps} of warm-up, unprofiled."
        print(f"nemo-overlap: {_summary(outcome, self.estimate()) if outcome else too_short}", flush=True)


def _from_every_rank(values: list[float], rank: int, ranks: int, device: Any) -> list[list[float]]:
    """A row for each value and a column for each rank. Gathering objects would unpickle once for each rank."""
    table = torch.zeros(len(values), ranks, dtype=torch.float64)
    table[:, rank] = torch.tensor(values, dtype=torch.float64)
    if ranks > 1:
        table = table.to(device)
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

    line = f"throughput over {outcome['measured_steps']} steps after warm-up: {listed(outcome)}."
    return f"{line} The plan estimated {listed(estimate)}." if estimate else line
