"""How close the memory model, the time model and the search come to published figures. Draws the plot in the docs.

Run as `python -m benchmarks.planner_accuracy`. It fits the constants again for each group that it leaves out.
"""

from dataclasses import replace
from itertools import combinations, compress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from benchmarks.fit_time_model import PRIORS, PROGRESS_PRIORS, all_runs, as_fit, errors, held_out_errors
from benchmarks.published import (
    describe,
    full_size_peaks,
    memory_runs,
    published_runs,
    recommended_layouts,
    usual_overlaps,
)
from nemo_overlap.plan.estimate.memory import estimate_memory
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.search.ranking import search

PLOT = Path(__file__).parents[1] / "docs" / "planner_accuracy.png"
STYLES = {
    "a100": ("#0072B2", "o"),
    "h100": ("#009E73", "s"),
    "h200": ("#000000", "P"),
    "b200": ("#E69F00", "^"),
    "b300": ("#56B4E9", "X"),
    "gb200": ("#D55E00", "D"),
    "gb300": ("#CC79A7", "v"),
}


def summary(misses):
    median, p90, worst = np.percentile(np.abs(misses), [50, 90, 100])
    return f"median {median:.1%}, 90th percentile {p90:.1%}, worst {worst:.1%}"


def measured_tokens(cases):
    return np.array([float(case.row["tokens_per_s_per_gpu"]) for case in cases])


def report_memory():
    cases = memory_runs()
    misses = [estimate_memory(*c.arguments).total_gib / float(c.row["peak_allocated_gib"]) - 1 for c in cases]
    print(f"Memory, {len(cases)} allocated peaks: {summary(misses)}")
    for case in full_size_peaks():
        peak, stock = float(case.row["peak_gib"]), estimate_memory(*case.arguments)
        ours = estimate_memory(replace(case.job, config=ObservedConfig()), *case.arguments[1:])
        print(
            f"  {case}: published {peak} GiB; Megatron's defaults {stock.total_gib / peak - 1:+.1%}, "
            f"our recipes' settings {ours.total_gib / peak - 1:+.1%}, "
            f"those with head room {ours.with_head_room_gib / peak - 1:+.1%}"
        )
    for name, group in {"recommended layout": recommended_layouts(), "published run": published_runs()}.items():
        fullest = max(group, key=lambda case: case.memory_share)
        print(f"  Fullest {name}: {fullest.memory_share:.0%} of the GPU, {fullest}")


def report_time(cases, held_out):
    has_experts = np.array([case.job.model.experts > 0 for case in cases])
    on_nemo = np.array([case.years == 0 for case in cases])
    by_gpu = held_out_errors(cases, lambda case: case.gpu.key)
    by_priors = errors(cases, as_fit([prior.value for prior in (*PRIORS, *PROGRESS_PRIORS)]))
    for name, rows in {"Dense": ~has_experts, "With experts": has_experts}.items():
        models = dict.fromkeys(case.model for case in compress(cases, rows))
        print(f"{name}, {rows.sum()} runs of {len(models)} models")
        print(f"  One model left out: {summary(held_out[rows])}")
        print(f"  The same, {(rows & on_nemo).sum()} runs on software up to 25.11: {summary(held_out[rows & on_nemo])}")
        print(f"  One GPU left out: {summary(by_gpu[rows])}")
        print(f"  Priors alone: {summary(by_priors[rows])}")
        for model in models:
            misses = held_out[[case.model == model for case in cases]]
            print(f"    {model}, {len(misses)} runs: {summary(misses)}, bias {np.median(misses):+.0%}")
    misses = [estimate_step(*case.arguments).step_s / float(case.row["step_s"]) - 1 for case in memory_runs()]
    print(f"  Step time of the memory runs, never fitted: {min(misses):+.0%} to {max(misses):+.0%}")


def report_ranking(cases, held_out):
    sweep = [index for index, case in enumerate(cases) if case.row["source_repo"].endswith("vTrain")]
    measured = measured_tokens(cases)[sweep]
    predicted = measured * (1 + held_out[sweep])
    pairs = [
        (predicted[a] - predicted[b]) * (measured[a] - measured[b]) > 0 for a, b in combinations(range(len(sweep)), 2)
    ]
    print(
        f"A100 sweep, {len(sweep)} runs, each held out: Spearman {spearmanr(predicted, measured)[0]:.2f}, "
        f"{np.mean(pairs):.0%} of pairs in order, the predicted best is "
        f"{1 - measured[predicted.argmax()] / measured.max():.1%} below the measured best"
    )


def against_first(case, pins):
    """How far NVIDIA's layout is predicted behind the search's first, the part that differs most, and that layout."""
    first = next(search(case.job, Hardware(case.gpu), Request(Pins.named(pins))))
    theirs = estimate_step(*case.arguments)
    ours = estimate_step(case.job, case.gpu, first, usual_overlaps(case.job, case.gpu, first))
    cause = max(theirs.parts, key=lambda part: theirs.parts[part] - ours.parts[part])
    return 1 - ours.step_s / theirs.step_s, cause, first


def report_search():
    cases = recommended_layouts()
    alike = [against_first(case, {"cuda_graphs": case.layout.cuda_graphs}) for case in cases]
    unpinned = [against_first(case, {}) for case in cases]
    for name, results in {"CUDA graphs on NVIDIA's side only": unpinned, "CUDA graphs alike": alike}.items():
        within = sum(behind <= 0.05 for behind, _, _ in results)
        print(f"Recommended layouts within 5% of our first, {name}: {within} of {len(cases)}")
    for case, (behind, cause, first) in zip(cases, alike, strict=True):
        if behind > 0.05:
            print(f"  {behind:.1%} behind, mostly {cause}: {case} | ours {describe(first)}")


def draw(cases, held_out):
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    rates, misses = figure.subplots(1, 2, sharex=True)
    measured = measured_tokens(cases)
    for key, (colour, marker) in STYLES.items():
        rows = [case.gpu.key == key for case in cases]
        style = dict(color=colour, marker=marker, s=22, alpha=0.7, linewidths=0)
        rates.scatter(measured[rows], (measured * (1 + held_out))[rows], label=key.upper(), **style)
        misses.scatter(measured[rows], 100 * held_out[rows], **style)
    ends = [measured.min() * 0.8, measured.max() * 1.25]
    rates.plot(ends, ends, color="grey", linewidth=0.8, zorder=0)
    rates.set(xscale="log", yscale="log", ylabel="Predicted tokens/s per GPU")
    rates.legend(frameon=False)
    misses.axhline(0, color="grey", linewidth=0.8, zorder=0)
    misses.axhspan(-5, 5, color="grey", alpha=0.12, linewidth=0, zorder=0)
    misses.set(ylabel="Predicted over published, % (band: 5%)")
    for axes in (rates, misses):
        axes.set(xlabel="Published tokens/s per GPU")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{len(cases)} published runs, each predicted by a fit without its model")
    figure.savefig(PLOT, dpi=110)


def main():
    report_memory()
    report_search()
    cases = all_runs()
    held_out = held_out_errors(cases)
    report_time(cases, held_out)
    report_ranking(cases, held_out)
    draw(cases, held_out)


if __name__ == "__main__":
    main()
