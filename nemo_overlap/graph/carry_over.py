"""Gives a resubmitted recipe the mathematics that its run began with, and its rule for keeping checkpoints."""

import sys
from dataclasses import replace
from itertools import product
from typing import Any

import fiddle as fdl

from nemo_overlap.graph.apply import DATA_SEED
from nemo_overlap.graph.build import build_recipe
from nemo_overlap.graph.pieces import note_of, write_note
from nemo_overlap.mcore.access import class_of, explicit_arguments, get
from nemo_overlap.mcore.configs import path_of
from nemo_overlap.plan.blend import is_blend_file, read_blend
from nemo_overlap.plan.findings import JobError, warning
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resume import ResumeState

_UNSET = object()


def carry_over(graph: Any, request: Request, resumed: ResumeState) -> None:
    """Changes in `graph` what the kept keys would have changed in the factory's result, unless the user has."""
    note = note_of(graph)
    recipe, keys = note.recipe, resumed.retention_for(request) | note.keys | resumed.mathematics_for(request)
    data_seed = get(graph.data, DATA_SEED.field)
    _merge(build_recipe(recipe, note.keys), build_recipe(recipe, keys), graph)
    if path_of(DATA_SEED) in (note.user_fields or ()):  # the merge cannot tell it from an equal default
        setattr(graph.data, DATA_SEED.field, data_seed)
    write_note(graph, replace(note, keys=keys))

    path = keys[RunOptions.data_path]
    if resumed.blend and path and is_blend_file(path) and path == resumed.pins[RunOptions.data_path]:
        _keep_blend(graph, path, resumed.blend)


def _keep_blend(graph: Any, path: str, blend: Any) -> None:
    if graph.data.paths == blend:
        return
    graph.data.paths = blend
    try:
        edited = read_blend(path) != blend
    except JobError:
        edited = True
    if edited:
        message = f"{path} has changed, but the run keeps its blend. To change that, save the file under a new name."
        print(f"nemo-overlap: {warning('mathematics-changed', message)}", file=sys.stderr)


def _merge(before: Any, after: Any, target: Any) -> None:
    """Makes in `target` each change from `before` to `after`, wherever `target` still has the value of `before`."""
    for name in {*explicit_arguments(before), *explicit_arguments(after)} - {"recipe"}:
        old, new, current = (explicit_arguments(node).get(name, _UNSET) for node in (before, after, target))
        if _same_kind(old, new, current):
            _merge(old, new, current)
        elif name == "callbacks":
            for callbacks in product(old, new, current):
                if _same_kind(*callbacks):
                    _merge(*callbacks)
        elif old == new or current != old:
            continue
        elif new is _UNSET:
            delattr(target, name)
        else:
            setattr(target, name, new)


def _same_kind(*nodes: Any) -> bool:
    return all(isinstance(node, fdl.Buildable) for node in nodes) and len(set(map(class_of, nodes))) == 1
