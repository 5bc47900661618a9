"""Gives a resubmitted recipe the mathematics that its run began with."""

import sys
from typing import Any

import fiddle as fdl

import nemo_overlap.recipes  # noqa: F401 (fills RECIPES)
from nemo_overlap.graph.build import build_recipe
from nemo_overlap.graph.parts import record_of
from nemo_overlap.plan.blend import is_blend_file, read_blend
from nemo_overlap.plan.findings import JobError, warning
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.recipe import RECIPES
from nemo_overlap.plan.resume import Kept, kept_mathematics
from nemo_overlap.training.fields import class_of, passed

_UNSET = object()


def carry_over(recipe: Any, job: Job, kept: Kept) -> None:
    """Changes in `recipe` what the kept keys would have changed in the factory's result, unless the user has."""
    record = record_of(recipe) or {}
    keys = record["keys"] | kept_mathematics(job, kept)
    _merge(build_recipe(RECIPES[job.recipe], record["keys"]), build_recipe(RECIPES[job.recipe], keys), recipe)
    record["keys"] = keys

    path, blend = keys.get("data_path", ""), kept["mathematics"].get("blend")
    if blend and is_blend_file(path) and path == kept["mathematics"]["data_path"]:
        recipe.data.paths = blend
        try:
            edited = read_blend(path) != blend
        except JobError:
            edited = True
        if edited:
            message = (
                f"{path} has changed, but the run keeps its blend. To change that, save the file under a new name."
            )
            print(f"nemo-overlap: {warning('mathematics-changed', message)}", file=sys.stderr)


def _merge(before: Any, after: Any, target: Any) -> None:
    for name in {*passed(before), *passed(after)} - {"recipe"}:
        old, new, current = (passed(node).get(name, _UNSET) for node in (before, after, target))
        if _same_kind(old, new, current):
            _merge(old, new, current)
        elif name == "callbacks":
            for callbacks in ((a, b, c) for a in old for b in new for c in current if _same_kind(a, b, c)):
                _merge(*callbacks)
        elif old == current != new:
            delattr(target, name) if new is _UNSET else setattr(target, name, new)


def _same_kind(*nodes: Any) -> bool:
    return all(isinstance(node, fdl.Buildable) for node in nodes) and len(set(map(class_of, nodes))) == 1
