"""Finds the fields of one of our recipes that the user has overridden."""

import functools
from dataclasses import replace
from typing import Any

from nemo_overlap.graph.apply import FOLLOWING_FIELDS, WRITTEN_BY_PLAN
from nemo_overlap.graph.build import build_recipe
from nemo_overlap.graph.pieces import note_of, require_configs, write_note
from nemo_overlap.mcore.access import explicit_arguments
from nemo_overlap.mcore.configs import path_of
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import EXPERT_KERNELS, RecipeSettings
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, Target, settings_of
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.recipe_note import RecipeNote

_WRITTEN_SETTINGS = (*settings_of(Job), *settings_of(Layout), *settings_of(RecipeSettings), *settings_of(Schedule))
_OF_THE_SCHEDULE = {target for setting in settings_of(Schedule) for target in setting.targets}


def find_user_fields(configs: NemoConfigs, note: RecipeNote) -> list[str]:
    """Lists the overridden ones among the fields that a plan writes.

    Fiddle's history tells an override from the plan's value, even an equal one. A recipe that was saved and loaded has
    no history, and is compared with what the factory makes of the same keys.
    """

    @functools.cache
    def untouched() -> NemoConfigs:
        return require_configs(build_recipe(note.recipe, note.keys))

    def overridden(target: Target) -> bool:
        piece = configs.piece(target)
        if target.field not in explicit_arguments(piece):
            return target in _OF_THE_SCHEDULE  # a factory states all of those, so the user has replaced the piece
        if entries := piece.__argument_history__.get(target.field):
            return bool(entries[-1].location != WRITTEN_BY_PLAN)
        if note.user_fields is not None and target not in _OF_THE_SCHEDULE:  # which older notes leave out
            return False  # submitted before: the note is complete, and the rest is that submission's plan
        return bool(configs.read(target) != untouched().read(target))

    targets = {*FOLLOWING_FIELDS, *(target for setting in _WRITTEN_SETTINGS for target in setting.targets)}
    return sorted({*(note.user_fields or ()), *map(path_of, filter(overridden, targets))})


def note_older_overrides(graph: Any) -> None:
    """In a recipe that was submitted before plans wrote the levers for speed, only the user can have set one."""
    note = note_of(graph)
    if note.user_fields is None or note.knows_levers:
        return
    configs = require_configs(graph)
    levers: tuple[Setting[Any], ...] = (Layout.pipeline_split, Layout.optimizer_instances, Layout.recompute_modules)
    targets = (target for setting in (*levers, *EXPERT_KERNELS) for target in setting.targets)
    stated = [path_of(target) for target in targets if target.field in explicit_arguments(configs.piece(target))]
    write_note(graph, replace(note, user_fields=sorted({*note.user_fields, *stated}), knows_levers=True))


def overridden_settings(user_fields: list[str]) -> list[Setting[Any]]:
    return [setting for setting in _WRITTEN_SETTINGS if any(path_of(each) in user_fields for each in setting.targets)]
