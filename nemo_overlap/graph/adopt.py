"""`with_overlap`: our callback for a recipe that is not ours."""

from typing import Any

import nemo_run as run
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_overlap.graph.parts import as_list, callbacks_of, record_of, require_parts
from nemo_overlap.plan.findings import JobError, error, suggest
from nemo_overlap.plan.keys import CALLBACK_KEYS, parse_keys
from nemo_overlap.plan.presets import PRESETS
from nemo_overlap.plan.tables import read_table
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.fields import built, get, passed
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
    parts = require_parts(recipe)
    if unknown := [key for key in settings if key not in CALLBACK_KEYS]:
        message = f"{unknown[0]!r} is not an argument of the callback. {suggest(unknown[0], CALLBACK_KEYS)}"
        raise JobError(error("unknown-key", message))

    stock, ours = callbacks_of(recipe, MegatronCommOverlapCallback), callbacks_of(recipe, CommOverlapCallback)
    arguments: dict[str, Any] = {}
    for callback in stock + ours:
        arguments |= {key: built(value) for key, value in passed(callback).items() if key in CALLBACK_KEYS}
        table = arguments.get("tp_comm_overlap_cfg")
        if callback in stock and table is not None and any(preset.table == read_table(table) for preset in PRESETS):
            del arguments["tp_comm_overlap_cfg"]
            if "tp_comm_overlap_rs_dgrad" in passed(parts.config):  # it went with the preset
                del parts.config.tp_comm_overlap_rs_dgrad
    replacement = run.Config(CommOverlapCallback, **parse_keys(arguments | settings), recipe=record_of(recipe) or {})
    others = [callback for callback in as_list(get(parts.trainer, "callbacks")) if callback not in stock + ours]
    if not callbacks_of(recipe, Throughput):
        others.append(run.Config(Throughput))
    parts.trainer.callbacks = [replacement, *others]
    _use_layers_that_exist(parts.config)
    return recipe


def _use_layers_that_exist(config: Any) -> None:
    """NeMo's GPT-3 configs default to a layer class that it no longer ships. A user's own request gets a warning."""
    flag = "use_transformer_engine_full_layer_spec"
    if get(config, flag) and flag not in passed(config):
        setattr(config, flag, False)
        if get(config, "bias_dropout_add_fusion") and "bias_dropout_fusion" not in passed(config):
            config.bias_dropout_fusion = True  # the name that Megatron reads
