"""Applies the node's plan to a submitted recipe, between deserialising it and building it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import nemo_run as run
import yaml
from nemo_run.core.serialization import yaml as _yaml_support  # noqa: F401 (registers run.Partial's representer)

from nemo_overlap.graph.adopt_layout import still_searched, write_searched
from nemo_overlap.graph.apply import apply_plan, hand_to_callback
from nemo_overlap.graph.on_node import apply_nodes_plan
from nemo_overlap.graph.pieces import note_of, require_configs, write_note
from nemo_overlap.graph.user_fields import note_older_overrides
from nemo_overlap.node.boot import node_for
from nemo_overlap.plan.findings import JobError, error, raise_errors
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.reading import Reading
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.training.configs import NemoConfigs


class ResolvedOnNode(run.Partial):
    """A submitted recipe. On its compute node it loads as a plain `run.Partial` with that node's layout.

    NeMo-Run has no hook at that point, and rewriting the job's command would miss launchers that hide it in a script.
    Saved jobs name this class, so it must stay importable from here.
    """

    @classmethod
    def __unflatten__(cls, values: Iterable[Any], metadata: Any) -> Any:
        graph = run.Partial.__unflatten__(values, metadata)
        note_older_overrides(graph)
        node = node_for(note_of(graph).task)
        if node is None or node.task.job is None:
            return _resolve_on_node(graph)
        raise_errors(apply_nodes_plan(graph, node, node.task.job, node.task.request).findings)
        return graph


def prepare_for_node(graph: Any, reading: Reading, plan: Plan, digest: str) -> None:
    """Edits a recipe that is being submitted as the task with this digest."""
    hand_to_callback(graph, reading.request.pins.only(settings_of(OverlapSettings)))
    if reading.job.recipe:
        write_note(graph, replace(note_of(graph), user_fields=reading.user_fields, task=digest, knows_levers=True))
        apply_plan(graph, plan)  # so that the saved job, and later plugins, see the job's real size
        _resolve_on_node(graph)
        return
    if plan.layout.buffer_registration:  # the plugin may have asked for it
        _register_buffers(require_configs(graph))
    if reading.job.searches:
        write_searched(graph, plan.job, plan.layout, still_searched(graph))
        write_note(graph, replace(note_of(graph), task=digest))
        _resolve_on_node(graph)


def _register_buffers(configs: NemoConfigs) -> None:
    (target,) = Layout.buffer_registration.targets
    if not configs.accepts(Layout.buffer_registration, target, True):
        message = "user_buffer_registration=True needs a DDP config. Set trainer.strategy.ddp to one, or drop it."
        raise JobError(error("setting-has-no-target", message))
    setattr(configs.piece(target), target.field, True)


def _resolve_on_node(graph: Any) -> Any:
    """Turns a recipe into a ResolvedOnNode. It does so in place, because NeMo-Run keeps the object."""
    object.__setattr__(graph, "__class__", ResolvedOnNode)
    return graph


yaml.SafeDumper.add_representer(ResolvedOnNode, yaml.SafeDumper.yaml_representers[run.Partial])
