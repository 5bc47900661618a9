"""Applies the node's plan to a submitted recipe, between deserialising it and building it."""

from collections.abc import Iterable
from typing import Any

import nemo_run as run
import yaml
from nemo_run.core.serialization import yaml as _yaml_support  # noqa: F401 (registers run.Partial's representer)

from nemo_overlap.graph.apply import apply_plan
from nemo_overlap.graph.carry_over import carry_over
from nemo_overlap.graph.parts import record_of
from nemo_overlap.node.boot import node_for
from nemo_overlap.plan.findings import raise_errors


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


def resolve_on_node(recipe: Any) -> Any:
    """In place, because NeMo-Run keeps the object that it handed to the plugin."""
    object.__setattr__(recipe, "__class__", ResolvedOnNode)
    return recipe


yaml.SafeDumper.add_representer(ResolvedOnNode, yaml.SafeDumper.yaml_representers[run.Partial])
