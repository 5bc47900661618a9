"""`with_overlap`: our callback, keys and search for a recipe that is not ours."""

import copy
from dataclasses import replace
from typing import Any

import nemo_run as run
from megatron.core.fusions import fused_bias_geglu
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_overlap.graph.adopt_keys import senseless_keys, write_keys
from nemo_overlap.graph.adopt_layout import left_to_a_search, searchable, write_layout_keys, write_searched
from nemo_overlap.graph.broken_models import has_the_other_quick_gelu
from nemo_overlap.graph.build import hardware_until_the_node_knows
from nemo_overlap.graph.pieces import as_list, callbacks_of, note_of, require_configs, write_note
from nemo_overlap.graph.read import read_recipe
from nemo_overlap.mcore.access import build_if_config, explicit_arguments, get
from nemo_overlap.mcore.fields import RS_DGRAD, read_layout
from nemo_overlap.plan.findings import JobError, error, raise_errors
from nemo_overlap.plan.from_keys import NOTED_OF_THE_JOB, runs_on_the_cpu, without_auto
from nemo_overlap.plan.keys import CALLBACK_KEYS, parse_keys, user_pins
from nemo_overlap.plan.parsing.pipeline_split import AUTO
from nemo_overlap.plan.parsing.userbuffer_table import read_table
from nemo_overlap.plan.parsing.values import word
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.throughput import Throughput


def with_overlap(recipe: Any, layout: str | None = None, **keys: Any) -> Any:
    """Gives a NeMo recipe `CommOverlapCallback`, with settings that are chosen on the compute node.

    NeMo's own overlap callback is replaced: its arguments carry over, except for one of NeMo's presets, which is right
    for one GPU and shape only. A GPT-3 config gets the usual Transformer Engine layers, because NeMo no longer ships
    those that it names.

    Args:
        layout: with "auto", the compute node searches for the fastest layout. Otherwise it stays the recipe's.
        keys: those of our own recipes, such as `num_nodes=16` or `rehearse=True`. See docs/own-model.md.

    Returns:
        The same recipe, changed in place. Submit it with `PerfEnvPlugin`.

    Raises:
        JobError: a key is wrong, or has no place in this recipe. The recipe is then as it was.
    """
    require_configs(recipe)
    if layout is not None and word(str(layout)) != "auto":
        message = f"layout={layout!r:.80} must be 'auto', or be left out. To state a layout, give keys such as tp=2."
        raise JobError(error("bad-value", message))
    pins = user_pins(keys)
    of_the_graph = pins.without(CALLBACK_KEYS.values())
    if note_of(recipe).name and of_the_graph:
        message = f"{note_of(recipe).name} takes {of_the_graph} itself. Give that to the factory."
        raise JobError(error("setting-has-no-target", message))
    searches = layout is not None
    if note_of(recipe).name and searches:
        message = (
            f"{note_of(recipe).name} already gets its layout on the compute node. Drop layout='auto'; "
            "`nemo-overlap search` lists other layouts, with the keys that give each."
        )
        raise JobError(error("setting-has-no-target", message))
    if pins[Layout.pipeline_split] == AUTO and not searches:
        message = "pipeline_split=auto is a part of the search. Add layout='auto', and give as keys the sizes to keep."
        raise JobError(error("bad-value", message))
    pins = without_auto(pins)
    if searches or of_the_graph:
        _adopt(copy.deepcopy(recipe), pins, searches)  # so that a refusal leaves the recipe whole
    _adopt(recipe, pins, searches)
    return recipe


def _adopt(recipe: Any, pins: Pins, searches: bool) -> None:
    _replace_callback(recipe, pins.only(CALLBACK_KEYS.values()))
    _use_layers_that_exist(recipe.model.config)
    if has_the_other_quick_gelu(recipe.model.config):
        recipe.model.config.activation_func = fused_bias_geglu.quick_gelu
    if keys := pins.without(CALLBACK_KEYS.values()):
        _take_keys(recipe, keys)
    if searches and not runs_on_the_cpu(note_of(recipe).keys):  # CPU ranks have a layout of their own
        _leave_layout_to_the_node(recipe)


def _take_keys(recipe: Any, keys: Pins) -> None:
    note = note_of(recipe)
    if runs_on_the_cpu(note.keys):
        message = f"The recipe has become a rehearsal, and cannot take {keys} now. Give all keys in one call."
        raise JobError(error("bad-value", message))
    run_keys = keys.without(settings_of(Layout))
    if note.took_run_keys and run_keys:  # keys share parts of the recipe, which are written whole
        message = f"{run_keys} could undo the keys that with_overlap has already written. Give all keys in one call."
        raise JobError(error("bad-value", message))
    job = keys.laid_over(read_recipe(recipe, Pins()).job)
    job = replace(
        job, rehearsal=runs_on_the_cpu(keys), synthetic_data=job.synthetic_data and RunOptions.data_path not in keys
    )
    raise_errors(list(senseless_keys(recipe, job, keys)))
    noted = keys.only([*settings_of(RunOptions), *settings_of(Layout), *NOTED_OF_THE_JOB])
    note = replace(note, keys=note.keys | noted, took_run_keys=note.took_run_keys or bool(run_keys))
    write_note(recipe, replace(note, searched=None) if job.rehearsal else note)
    if job.rehearsal:
        from nemo_overlap.graph.adopt_rehearsal import rehearse  # a GPU run never loads the CPU stand-in

        rehearse(recipe, job, keys)
    else:
        if run_keys:
            write_keys(recipe, job, keys)
        write_layout_keys(recipe, job, keys)


def _leave_layout_to_the_node(recipe: Any) -> None:
    """Writes a provisional layout, as a factory does. Errors wait, since an override may yet mend them."""
    job, request, *_ = read_recipe(recipe, Pins())
    if not job.is_modelled:
        message = (
            "layout='auto' needs an estimate, and there is none for this kind of model, adapter or optimizer. State "
            "the layout with keys such as tp=2, and try it with nemo_overlap.preflight."
        )
        raise JobError(error("no-estimate", message))
    layout, note = read_layout(require_configs(recipe)), note_of(recipe)
    free = [setting for setting in searchable(recipe, job, layout) if setting not in note.keys]
    job, request = left_to_a_search(recipe, job, request, free)
    write_searched(recipe, job, resolve(job, hardware_until_the_node_knows(job), request, advise=False).layout, free)


def _replace_callback(recipe: Any, settings: Pins) -> None:
    configs = require_configs(recipe)
    stock = callbacks_of(recipe, MegatronCommOverlapCallback)
    replaced = stock + callbacks_of(recipe, CommOverlapCallback)
    arguments: dict[str, Any] = {}
    for callback in replaced:
        arguments |= {
            key: build_if_config(value) for key, value in explicit_arguments(callback).items() if key in CALLBACK_KEYS
        }
        table = arguments.get(OverlapSettings.tp_comm_overlap_cfg.name)
        if callback in stock and table is not None and any(preset.table == read_table(table) for preset in PRESETS):
            del arguments[OverlapSettings.tp_comm_overlap_cfg.name]
            if RS_DGRAD in explicit_arguments(configs.config):  # it went with the preset
                delattr(configs.config, RS_DGRAD)
    note = note_of(recipe).to_dict()
    replacement = run.Config(CommOverlapCallback, **parse_keys(arguments | settings.by_name), recipe=note)
    others = [callback for callback in as_list(get(configs.trainer, "callbacks")) if callback not in replaced]
    if not callbacks_of(recipe, Throughput):
        others.append(run.Config(Throughput))
    configs.trainer.callbacks = [replacement, *others]


def _use_layers_that_exist(config: Any) -> None:
    """Turns off the default of NeMo's GPT-3 configs, a layer class that it no longer ships, unless the user set it."""
    flag = ObservedConfig.use_transformer_engine_full_layer_spec.name
    if get(config, flag) and flag not in explicit_arguments(config):
        setattr(config, flag, False)
        if get(config, "bias_dropout_add_fusion") and "bias_dropout_fusion" not in explicit_arguments(config):
            config.bias_dropout_fusion = True  # the name that Megatron reads
