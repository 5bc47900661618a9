"""Applies the node's plan to a submitted recipe, between deserialising it and building it."""

from collections.abc import Iterable
from typing import Any

import nemo_run as run
import yaml
from nemo_run.core.serialization import yaml as _yaml_support  # noqa: F401 (registers run.Partial's representer)

from nemo_overlap.graph.apply import apply_plan, keep_settings
from nemo_overlap.graph.carry_over import carry_over
from nemo_overlap.graph.parts import record_of, require_parts
from nemo_overlap.graph.read import Reading
from nemo_overlap.node.boot import node_for
from nemo_overlap.plan.findings import raise_errors
from nemo_overlap.plan.plan import Plan
from nemo_overlap.training.fields import has


class ResolvedOnNode(run.Partial):
    """A submitted recipe. On its compute node it loads as a plain `run.Partial` with that node's layout.

    NeMo-Run has no hook at that point, and rewriting the job's command would miss launchers that hide it in a script.
    Saved jobs name this class, so it must stay importable from here.
    """

    @classmethod
    def __unflatten__(cls, values: Iterable[Any], metadata: Any) -> Any:
        recipe = run.Partial.__unflatten__(values, metadata)
        node = node_for((record_of(recipe) or {}).get("task", ""))
        if node is None or node.task.job is None:
            return resolve_on_node(recipe)
        plan = node.plan(node.task.job, node.task.request)
        raise_errors(plan.findings)
        if node.kept:
            carry_over(recipe, node.task.job, node.kept)
        apply_plan(recipe, plan)
        return recipe


def prepare_for_node(recipe: Any, reading: Reading, plan: Plan, digest: str) -> None:
    """Edits a recipe that is being submitted as the task with this digest."""
    keep_settings(recipe, reading.request.settings)
    if reading.job.recipe and (record := record_of(recipe)):
        record.update(yours=reading.yours, task=digest)
        apply_plan(recipe, plan)  # so that the saved job, and later plugins, see the job's real size
        resolve_on_node(recipe)
    elif reading.request.layout["buffer_registration"] and has(ddp := require_parts(recipe).ddp, "nccl_ub"):
        ddp.nccl_ub = True


def resolve_on_node(recipe: Any) -> Any:
    """In place, because NeMo-Run keeps the object that it handed to the plugin."""
    object.__setattr__(recipe, "__class__", ResolvedOnNode)
    return recipe


yaml.SafeDumper.add_representer(ResolvedOnNode, yaml.SafeDumper.yaml_representers[run.Partial])
