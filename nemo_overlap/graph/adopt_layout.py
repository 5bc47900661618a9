"""The layout of a recipe that is not ours: which parts keys change, and which `layout="auto"` leaves to the node."""

from dataclasses import replace
from typing import Any

from nemo.collections import llm

from nemo_overlap.graph.apply import RECOMPUTE_METHOD, WRITTEN_BY_PLAN, spell_out_ddp, writing_as_plan
from nemo_overlap.graph.pieces import as_list, note_of, require_configs, write_note
from nemo_overlap.mcore.access import class_of, explicit_arguments, get, is_a
from nemo_overlap.mcore.fields import layout_values, read_layout
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, make_layout
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.recipe_settings import needed_by
from nemo_overlap.plan.search import free_settings
from nemo_overlap.plan.search.free_settings import ENDS, Settings
from nemo_overlap.training.layer_spec import builds_layers_alike


def searchable(graph: Any, job: Job, layout: Pins) -> Settings:
    """Lists the settings that a search may change without breaking this recipe."""
    configs = require_configs(graph)
    kept: Settings = []
    if any(class_of(each).__name__ == "DeepEPCallback" for each in as_list(get(configs.trainer, "callbacks"))):
        kept += [Layout.ep, Layout.etp]
    if is_a(configs.data, llm.FineTuningDataModule):  # CP needs another loss, and packing one sample at a time
        kept += [Layout.cp, Layout.micro_batch_size, Layout.offload_layers]
    return free_settings.searchable(job, layout, builds_layers_alike(configs.config), kept)


def beyond_advice(graph: Any, job: Job, layout: Pins) -> list[str]:
    """Names the settings that a way out must keep: no key reaches them, or another value could break the recipe."""
    free = searchable(graph, job, layout)
    keyless = [each for each in ENDS if each.name not in (note_of(graph).searched or {})]
    return [each.name for each in settings_of(Layout) if each not in free or each in keyless]


def left_to_a_search(graph: Any, job: Job, request: Request, free: Settings) -> tuple[Job, Request]:
    """Returns the job as it is when a search chooses the `free` settings."""
    return free_settings.left_to_a_search(job, request, free, note_of(graph).own_layout)


def still_searched(graph: Any) -> Settings:
    """Lists the settings that the node chooses, which are those that no override has touched since `with_overlap`."""
    configs, planned = require_configs(graph), note_of(graph).searched or {}
    now = read_layout(configs)

    def overridden(setting: Setting[Any]) -> bool:
        histories = [configs.piece(target).__argument_history__.get(target.field) for target in setting.targets]
        # A recipe that was saved and loaded has no history, so there only another value shows an override.
        touched = any(entries and entries[-1].location != WRITTEN_BY_PLAN for entries in histories)
        follows = setting is Layout.etp and not configs.read(*setting.targets)
        return touched or (now[setting] != planned[setting.name] and not follows)

    return [setting for setting in settings_of(Layout) if setting.name in planned and not overridden(setting)]


def stated_layout(graph: Any, layout: Pins) -> Pins:
    """Marks as the user's what a key or an override has set."""
    note = note_of(graph)
    free = still_searched(graph)
    stated = [
        setting
        for setting in settings_of(Layout)
        if note.keys.get(setting) == layout[setting] is not None or setting.name in (note.searched or {})
    ]
    return layout | layout.only(stated).without(free).because(SET_BY_USER)


def write_searched(graph: Any, job: Job, layout: Layout, free: Settings) -> None:
    """Writes a plan's choice of the `free` settings, and notes it."""
    with writing_as_plan():
        _write(graph, job, layout, [*free, Layout.etp] if Layout.tp in free else free)  # or ETP would follow TP
    searched = {setting.name: setting.of(layout) for setting in free}
    write_note(graph, replace(note_of(graph), searched=searched, own_layout=job.own_layout))


def write_layout_keys(graph: Any, job: Job, keys: Pins) -> None:
    """Writes these settings of the layout, with those that follow from them."""
    before, asked = read_layout(require_configs(graph)), keys.only(settings_of(Layout))
    following = free_settings.following(before, asked)
    layout = make_layout(job, before.without(following) | asked)
    _write(graph, job, layout, [*following, *(setting for setting in settings_of(Layout) if setting in asked)])
    configs = require_configs(graph)
    for setting, value in needed_by(asked):
        [target] = setting.targets
        if configs.accepts(setting, target, value):
            setattr(configs.piece(target), target.field, value)


def _write(graph: Any, job: Job, layout: Layout, settings: Settings) -> None:
    if any(target.part == "ddp" for setting in settings for target in setting.targets):
        spell_out_ddp(graph.trainer.strategy)
    configs = require_configs(graph)
    values = [each for each in layout_values(job, layout) if each[0] in settings]
    if Layout.recompute_layers in settings:
        values.append((Layout.recompute_layers, RECOMPUTE_METHOD, "block" if layout.recompute_layers else None))
    for setting, target, value in values:
        if configs.accepts(setting, target, value):
            piece = configs.piece(target)
            if value is not None or target.field in explicit_arguments(piece) or configs.read(target):
                setattr(piece, target.field, _off(target.field) if value is None else value)


def _off(field: str) -> Any:
    """Returns what turns a field off. A model's class may have another default than Megatron."""
    off = {"cpu_offloading": False, "cpu_offloading_num_layers": 0, "cuda_graph_impl": "none"}
    return (off | {"enable_cuda_graph": False, "use_megatron_fsdp": False}).get(field)
