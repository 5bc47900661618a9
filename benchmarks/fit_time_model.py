"""Fits the time model's constants to the published runs, and writes them with their held-out error.

Run as `python -m benchmarks.fit_time_model`.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.published import published_runs
from nemo_overlap.plan.estimate import fitted
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.step_time import estimate_step

NOISE = 0.04  # releases differ by this much on one configuration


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
    loss_bytes=Prior(20, 0.5, 10, 40),  # from TE's kernel to Megatron's passes over an fp32 copy
    launch_s=Prior(50e-6, 0.5, 10e-6, 150e-6),
    grace_launch_s=Prior(70e-6, 0.5, 10e-6, 150e-6),
    drag=Prior(0.13, 0.25, 0.05, 0.4),  # NCCL takes 16 of some 140 SMs
    tp_drag=Prior(0.35, 0.5, 0.05, 0.8),
    straggling=Prior(0.004, 0.5, 0.0005, 0.015),
)


def errors(cases, constants):
    """Of the predicted tokens a second, as a share of the published."""
    predicted = [estimate_step(*case.arguments, constants).tokens_per_s_per_gpu for case in cases]
    return np.array(predicted) / [float(case.row["tokens_per_s_per_gpu"]) for case in cases] - 1


def fit(cases):
    """The most probable constants, given the priors. Each configuration counts once, however often it was published."""
    repeats = Counter(case.configuration for case in cases)
    weights = np.array([repeats[case.configuration] ** -0.5 for case in cases])
    value, spread, lowest, highest = np.array(PRIORS).T

    def constants(logs):
        return Constants(*(value * np.exp(logs)).tolist())

    def residuals(logs):
        misses = np.log1p(errors(cases, constants(logs))) / NOISE
        # Grows like a square root beyond the noise, so that one slow release does not bend the constants.
        robust = misses * np.sqrt(2 / (1 + np.sqrt(1 + misses**2)))
        return np.concatenate([weights * robust, logs / spread])

    bounds = np.log(lowest / value), np.log(highest / value)
    return constants(least_squares(residuals, np.zeros(len(value)), bounds=bounds, x_scale=spread, ftol=1e-4).x)


def held_out_errors(cases, group=lambda case: case.configuration):
    """Each row's error under constants that were fitted without any row of its group."""
    result = np.zeros(len(cases))
    for left_out in dict.fromkeys(map(group, cases)):
        rows = [index for index, case in enumerate(cases) if group(case) == left_out]
        constants = fit([case for case in cases if group(case) != left_out])
        result[rows] = errors([cases[index] for index in rows], constants)
    return result


def main():
    cases = published_runs()
    median, p90 = np.percentile(abs(held_out_errors(cases)), [50, 90])
    values = "".join(f"    {name}={value:.3g},\n" for name, value in fit(cases)._asdict().items())
    text = (
        '"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""\n\n'
        "from nemo_overlap.plan.estimate.constants import Constants\n\n"
        f"FITTED = Constants(\n{values})\n\n"
        f"# Of tokens a second, over {len(cases)} published runs, leaving out one configuration at a time.\n"
        f"MEDIAN_ERROR = {median:.3f}\n"
        f"P90_ERROR = {p90:.3f}\n"
    )
    Path(fitted.__file__).write_text(text)
    print(text)


if __name__ == "__main__":
    main()
