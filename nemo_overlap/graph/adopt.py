"""`with_overlap`: our callback for a recipe that is not ours."""

from typing import Any

import nemo_run as run
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_overlap.graph.pieces import as_list, callbacks_of, note_of, require_configs
from nemo_overlap.plan.findings import JobError, error, suggest
from nemo_overlap.plan.keys import CALLBACK_KEYS, parse_keys
from nemo_overlap.plan.parsing.userbuffer_table import read_table
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from nemo_overlap.training.access import build_if_config, explicit_arguments, get
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.fields import RS_DGRAD
from nemo_overlap.training.throughput import Throughput


def with_overlap(recipe: Any, **settings: Any) -> Any:
    """Gives a NeMo recipe `CommOverlapCallback`, with settings that are chosen on the compute node.

    The layout stays as the recipe has it. NeMo's own overlap callback is replaced: its arguments carry over, except
    for one of NeMo's presets, which is right for one GPU and shape only. A GPT-3 config gets the usual
    Transformer Engine layers, because NeMo no longer ships those that it names.

    Args:
        settings: arguments of `CommOverlapCallback`, which stay as you give them.

    Returns:
        The same recipe, changed in place. Submit it with `PerfEnvPlugin`.
    """
    configs = require_configs(recipe)
    if unknown := [key for key in settings if key not in CALLBACK_KEYS]:
        message = f"{unknown[0]!r} is not an argument of the callback. {suggest(unknown[0], CALLBACK_KEYS)}"
        raise JobError(error("unknown-key", message))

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
    replacement = run.Config(CommOverlapCallback, **parse_keys(arguments | settings), recipe=note)
    others = [callback for callback in as_list(get(configs.trainer, "callbacks")) if callback not in replaced]
    if not callbacks_of(recipe, Throughput):
        others.append(run.Config(Throughput))
    configs.trainer.callbacks = [replacement, *others]
    _use_layers_that_exist(configs.config)
    return recipe


def _use_layers_that_exist(config: Any) -> None:
    """Turns off the default of NeMo's GPT-3 configs, a layer class that it no longer ships, unless the user set it."""
    flag = ObservedConfig.use_transformer_engine_full_layer_spec.name
    if get(config, flag) and flag not in explicit_arguments(config):
        setattr(config, flag, False)
        if get(config, "bias_dropout_add_fusion") and "bias_dropout_fusion" not in explicit_arguments(config):
            config.bias_dropout_fusion = True  # the name that Megatron reads
