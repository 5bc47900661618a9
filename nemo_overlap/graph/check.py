"""`check`: what would happen to this recipe, without a GPU and without submitting it."""

import os
from dataclasses import replace
from typing import Any

from nemo_overlap.graph.read import Reading, read_recipe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.resolve import resolve_before_launch


def check(recipe: Any, gpu: str | None = None) -> Plan:
    """Runs every rule on a NeMo recipe, ours or any other, and leaves the recipe as it is.

    Args:
        gpu: a key such as "h100", or the name that nvidia-smi prints. By default the recipe's own; with "auto" the
            recipe passes if any known GPU can run it.

    Returns:
        The plan: `ok`, `findings` (each with `level`, `code` and `message`), and `to_dict()`, which gives the JSON
        of `nemo-overlap explain`.

    Raises:
        JobError: the recipe cannot be read as a job, such as with a size of 0.
    """
    return plan_for(read_for_gpu(recipe, gpu))


def read_for_gpu(graph: Any, gpu: str | None) -> Reading:
    target = user_pins({Job.gpu.name: gpu})
    reading = read_recipe(graph, target)
    return reading._replace(job=target.laid_over(reading.job))


def plan_for(reading: Reading) -> Plan:
    plan = resolve_before_launch(reading.job, reading.request, os.environ)  # a job inherits this shell's variables
    return replace(plan, findings=(*reading.findings, *plan.findings))
