"""`check`: what would happen to this recipe, without a GPU and without submitting it."""

import os
from dataclasses import replace
from typing import Any

from nemo_overlap.graph.adopt_layout import left_to_a_search, searchable
from nemo_overlap.graph.pieces import note_of
from nemo_overlap.graph.read import read_recipe
from nemo_overlap.plan.better_plans import better_plan_findings, faster_layout
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.reading import Reading
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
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
    return plan_for(recipe, read_for_gpu(recipe, gpu))


def read_for_gpu(graph: Any, gpu: str | None) -> Reading:
    target = user_pins({Job.gpu.name: gpu})
    reading = read_recipe(graph, target)
    return reading._replace(job=target.laid_over(reading.job))


def plan_for(graph: Any, reading: Reading) -> Plan:
    job, request = reading.job, reading.request
    plan = resolve_before_launch(job, request, os.environ)  # a job inherits this shell's variables
    plan = replace(plan, findings=(*reading.findings, *plan.findings))
    if not (plan.ok and plan.predicted.step):
        return plan
    if job.recipe or job.searches:
        return plan.with_findings(*better_plan_findings(plan, request))
    free = [each for each in searchable(graph, job, request.layout) if each not in note_of(graph).keys]
    searching, unpinned = left_to_a_search(graph, job, request, free)
    if not request.tunes:  # with_overlap decides what a recipe without a callback leaves off
        unpinned = replace(unpinned, pins=unpinned.pins.without(_defaults(request)), mode="tuned")
    way = "Use nemo_overlap.with_overlap(recipe, layout='auto')"
    return plan.with_findings(*faster_layout(plan, searching, unpinned, way))


def _defaults(request: Request) -> list[Setting[Any]]:
    return [each for each in settings_of(OverlapSettings) if not request.pins.set_by_user(each)]
