"""Fits the time model's constants to the published runs, and writes them with their held-out error.

Run as `python -m benchmarks.fit_time_model`.
"""

import subprocess
import sys
from collections import Counter
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.newer_runs import newer_runs
from benchmarks.published import published_runs
from nemo_overlap.plan.estimate import fitted
from nemo_overlap.plan.estimate.constants import Constants, Measured
from nemo_overlap.plan.estimate.step_time import estimate_step

NOISE = 0.04  # releases differ by this much on one configuration
NOISE_WITH_EXPERTS = 0.10  # their pages also leave out the dispatcher, recompute and CUDA graphs
DEGREES = 2


class Prior(NamedTuple):
    value: float
    spread: float  # one standard deviation, as a share of the value
    lowest: float
    highest: float


# The best single matmuls that have been measured reach 74% to 87% of the peak, memory traffic included.
PRIORS = Constants(
    matmul_ampere=Prior(0.90, 0.1, 0.55, 1.0),
    matmul_hopper=Prior(0.80, 0.1, 0.55, 0.95),
    matmul_blackwell=Prior(0.75, 0.1, 0.55, 0.95),
    matmul_blackwell_ultra=Prior(0.80, 0.1, 0.55, 0.95),
    fp8_matmul=Prior(0.95, 0.05, 0.8, 1.0),
    mxfp8_matmul=Prior(0.95, 0.05, 0.8, 1.0),
    attention=Prior(0.70, 0.15, 0.4, 0.9),
    memory=Prior(0.75, 0.15, 0.45, 0.92),
    operand_exposure=Prior(0.40, 0.4, 0.1, 1.0),
    idle_outputs=Prior(3e5, 0.3, 1e5, 4e6),  # a wave is 4e6, and cuBLAS picks tiles that fill most of the last
    loss_bytes=Prior(20, 0.5, 10, 40),  # from TE's kernel to Megatron's passes over an fp32 copy
    # Narrow, since few runs wait for the host, and at 80 us NVIDIA's recommended micro-batches would be too small.
    launch_s=Prior(50e-6, 0.1, 10e-6, 150e-6),
    grace_launch_s=Prior(70e-6, 0.5, 10e-6, 150e-6),
    drag=Prior(0.13, 0.25, 0.05, 0.4),  # NCCL takes 16 of some 140 SMs
    tp_drag=Prior(0.35, 0.5, 0.05, 0.8),
    straggling=Prior(0.004, 0.5, 0.0005, 0.015),
    fsdp_straggling=Prior(2, 0.4, 1, 5),
    sorting_bytes=Prior(32, 0.4, 12, 96),  # two sorts each way, forward and backward, each reading and writing
    all_to_all=Prior(0.8, 0.25, 0.3, 1.15),
    routing_launches=Prior(50, 0.5, 10, 200),
    grouped_launch=Prior(0.3, 0.7, 0.02, 1),
    imbalance=Prior(0.15, 0.7, 0.02, 0.6),
)


class Progress(NamedTuple):
    """Factors for each year of software after NeMo 2. They explain newer runs, and the product has none of them."""

    matmul: float
    fusion: float  # of the kernels that are bound by memory
    expert_kernels: float  # sorting, the exchange, and launches


PROGRESS_PRIORS = Progress(
    matmul=Prior(1.02, 0.03, 1.0, 1.2),
    fusion=Prior(1.1, 0.15, 1.0, 2.5),
    expert_kernels=Prior(1.3, 0.5, 1.0, 20),
)


class Fit(NamedTuple):
    constants: Constants
    progress: Progress

    def for_release(self, case):
        constants = self.constants
        matmul, fusion, experts = (factor**case.years for factor in self.progress)
        return constants._replace(
            **{name: value * matmul for name, value in constants._asdict().items() if name.startswith("matmul")},
            memory=constants.memory * fusion,
            sorting_bytes=constants.sorting_bytes / experts,
            all_to_all=constants.all_to_all * experts,
            routing_launches=constants.routing_launches / experts,
            grouped_launch=constants.grouped_launch / experts,
        )


def as_fit(values):
    return Fit(Constants(*values[: len(PRIORS)]), Progress(*values[len(PRIORS) :]))


def all_runs():
    return published_runs() + newer_runs()


def errors(cases, fit):
    """Of the predicted tokens a second, as a share of the published."""
    predicted = [estimate_step(*case.arguments, fit.for_release(case)).tokens_per_s_per_gpu for case in cases]
    return np.array(predicted) / [float(case.row["tokens_per_s_per_gpu"]) for case in cases] - 1


def fit(cases):
    """The most probable constants, given the priors. Each configuration counts once, however often it was published."""
    repeats = Counter(case.configuration for case in cases)
    weights = np.array([repeats[case.configuration] ** -0.5 for case in cases])
    noise = np.array([NOISE_WITH_EXPERTS if case.job.model.experts else NOISE for case in cases])
    value, spread, lowest, highest = np.array([*PRIORS, *PROGRESS_PRIORS]).T

    def constants(logs):
        return as_fit((value * np.exp(logs)).tolist())

    def residuals(logs):
        misses = np.log1p(errors(cases, constants(logs))) / noise
        # Student's t, so that one slow release, or a kernel that one model lacks, does not bend the constants.
        robust = np.sign(misses) * np.sqrt((DEGREES + 1) * np.log1p(misses**2 / DEGREES))
        return np.concatenate([weights * robust, logs / spread])

    bounds = np.log(lowest / value), np.log(highest / value)
    return constants(least_squares(residuals, np.zeros(len(value)), bounds=bounds, x_scale=spread, ftol=1e-4).x)


def held_out_errors(cases, group=lambda case: case.model):
    """Each row's error under constants that were fitted without any row of its group."""
    result = np.zeros(len(cases))
    for left_out in dict.fromkeys(map(group, cases)):
        rows = [index for index, case in enumerate(cases) if group(case) == left_out]
        constants = fit([case for case in cases if group(case) != left_out])
        result[rows] = errors([cases[index] for index in rows], constants)
    return result


def measured_range(cases, misses):
    """The held-out error of one class of models, and the ground that its runs cover."""
    median, p90 = np.percentile(abs(misses), [50, 90])

    def span(values):
        return min(values), max(values)

    return Measured(
        runs=len(cases),
        median_error=round(float(median), 3),
        p90_error=round(float(p90), 3),
        gpus=tuple(sorted({case.gpu.key for case in cases})),
        hidden=span([case.job.model.hidden for case in cases]),
        seq_length=span([case.job.seq_length for case in cases]),
    )


def main():
    cases = all_runs()
    misses, has_experts = held_out_errors(cases), np.array([case.job.model.experts > 0 for case in cases])
    dense, with_experts = (
        measured_range(list(compress(cases, chosen)), misses[chosen]) for chosen in (~has_experts, has_experts)
    )
    rounded = {name: float(f"{value:.3g}") for name, value in fit(cases).constants._asdict().items()}
    text = (
        '"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""\n\n'
        "from nemo_overlap.plan.estimate.constants import Constants, Measured\n\n"
        f"FITTED = {Constants(**rounded)}\n\nDENSE = {dense}\nWITH_EXPERTS = {with_experts}\n"
    )
    Path(fitted.__file__).write_text(text)
    subprocess.run([sys.executable, "-m", "ruff", "format", fitted.__file__], check=True)
    print(text)


if __name__ == "__main__":
    main()
