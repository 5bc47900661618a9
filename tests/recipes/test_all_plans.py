"""Every recipe on every GPU, and one on many sizes. That is hundreds of searches, too many for `make quick`."""

import os
from pathlib import Path

import pytest

from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.recipes import RECIPES
from tests.support.plans import codes, message, plan_of

MODELS = [name.removesuffix("_perf") for name in RECIPES]


@pytest.mark.parametrize("gpu", ["h100", "gb200", "a100-40gb"])
def test_any_node_count_gets_a_plan_or_counts_that_work(gpu):
    for nodes in (*range(1, 14), 31, 97, 127, 128):
        plan = plan_of(gpu=gpu, num_nodes=nodes)
        if not plan.ok:
            suggested = message(plan, "no-layout").rpartition(": ")[2].rstrip(".").split(", ")
            assert all(plan_of(gpu=gpu, num_nodes=count).ok for count in suggested)


def golden_lines(plan):
    """Every value with its origin and reason, the findings, and the estimate."""
    figures = ("step_s", "peak_memory_gib", "mfu")
    estimate = " ".join(f"{name}={plan.estimate[name]:.4g}" for name in figures if plan.estimate[name])
    return [*str(plan).splitlines()[1:], f"  estimate: {estimate or '-'}"]


def golden_text(name):
    """In full on the first GPU; on each other GPU, what differs."""
    first, *others = (plan_of(name, gpu) for gpu in GPUS)
    in_full = golden_lines(first)
    lines = [first.title, *in_full]
    for plan in others:
        lines += ["", plan.title, *(line for line in golden_lines(plan) if line not in in_full)]
        gone = [key for key in first.reasons if key not in plan.reasons]
        gone += sorted(codes(first) - codes(plan))
        if gone:
            lines.append(f"  without: {' '.join(gone)}")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", MODELS)
def test_golden_plans(name):
    """`make golden` rewrites the files; review the difference."""
    path = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("REWRITE_GOLDEN"):
        path.write_text(golden_text(name))
    assert golden_text(name) == path.read_text()
