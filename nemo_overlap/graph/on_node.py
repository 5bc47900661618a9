"""Gives a recipe the plan of the node that runs it. A submitted job and one under `exec` both come this way."""

from typing import Any

from nemo_overlap.graph.adopt_layout import still_searched, write_searched
from nemo_overlap.graph.apply import apply_plan
from nemo_overlap.graph.build import build_recipe
from nemo_overlap.graph.carry_over import carry_over
from nemo_overlap.graph.pieces import require_configs
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.rules.schedule import schedule_pins
from nemo_overlap.training.schedule_fields import changed_since


def apply_nodes_plan(graph: Any, node: Node, job: Job, request: Request) -> Plan:
    """Resolves the job for this node. One of our recipes is then given that plan, and what a resumed run keeps."""
    if job.plans_schedule:  # a plugin after ours may have changed it
        planned = schedule_pins(job, request).laid_over(Schedule())
        request = request.with_pins(changed_since(planned, require_configs(graph)))
    plan = node.plan(job, request.with_environment_of(node.task.request))
    if job.recipe:
        if node.resume_state:
            carry_over(graph, request, node.resume_state)
        apply_plan(graph, plan)
    elif job.searches:
        write_searched(graph, plan.job, plan.layout, still_searched(graph))
    return plan


def build_for_this_process(recipe: Recipe, keys: Pins) -> Any:
    """Builds what a factory returns. Under `nemo-overlap exec` that has the command's keys too, and the node's plan."""
    node = Node.of_this_process()
    if not (node and node.task.keys is not None and node.task.job and node.task.job.recipe == recipe.name):
        return build_recipe(recipe, keys)
    keys = Pins.named(node.task.keys) | keys
    graph, (job, request) = build_recipe(recipe, keys), describe(recipe, keys)
    if job.rehearsal == node.task.job.rehearsal:  # a node that was booted for a rehearsal has not probed its GPU
        apply_nodes_plan(graph, node, job, request)  # its errors wait, since an override may yet mend them
    return graph
