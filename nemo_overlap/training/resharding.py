"""Lets an optimizer resume from a checkpoint of another layout.

A save is Megatron's own, plus an index. So is a load on the same layout. Only a load on another is ours.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing import load_common_state_dict
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from nemo.lightning.io.pl import ckpt_to_weights_subdir
from nemo.utils import logging

from nemo_overlap.node.checkpoint_format import STATE_INDEX
from nemo_overlap.training.state_index import Piece, StateIndex, build_index, pieces_by_parameter
from nemo_overlap.training.state_reader import StateReader

# The entries that we ask the loader for, in place of Megatron's buckets.
_SETTINGS = "saved_settings"
_CONVERT = "convert"


def make_reshardable(chain: Any, trainer: Any) -> None:
    """Wraps two methods of one of Megatron's ChainedOptimizers."""
    if "sharded_state_dict" not in vars(chain):
        chain.sharded_state_dict = partial(_sharded_state_dict, chain.sharded_state_dict, chain, trainer)
        chain.load_state_dict = partial(_load_state_dict, chain.load_state_dict)


def _sharded_state_dict(
    megatrons: Any, chain: Any, trainer: Any, model_state: Any, is_loading: bool = False, **kwargs: Any
) -> Any:
    """NeMo looks for the name `kwargs` in this signature. Without it, it would not say which format it wants."""
    state, optimizers = megatrons(model_state, is_loading, **kwargs), chain.chained_optimizers
    states = [state] if len(optimizers) == 1 else list(state.values())
    pieces = pieces_by_parameter(model_state)
    index = build_index(optimizers, states, pieces)
    if index and not is_loading:
        states[0][STATE_INDEX] = index.to_json()
    if not (index and is_loading and trainer.ckpt_path):
        return state

    weights = ckpt_to_weights_subdir(trainer.ckpt_path, is_saving=False)
    saved = _saved_index(weights)
    if saved is None or saved == index:
        return state
    logging.info(f"nemo-overlap: {weights} was saved with another layout, so its optimizer state is converted.")
    rank = trainer.global_rank
    return {
        _SETTINGS: {
            name: ShardedObject(key, None, (1,), (0,), replica_id=rank) for name, key in saved.settings.items()
        },
        _CONVERT: LocalNonpersistentObject(partial(_convert, optimizers, pieces, weights, saved)),
    }


def _saved_index(weights: Path) -> StateIndex | None:
    state = load_common_state_dict(str(weights)).get("optimizer", [{}])[0]
    text = state.get(0, state).get(STATE_INDEX)  # chained optimizers are numbered, and a single one is not
    return StateIndex.from_json(text) if text else None


def _load_state_dict(megatrons: Any, state: Any) -> None:
    if _CONVERT in state:
        state[_CONVERT](state[_SETTINGS])
    else:
        megatrons(state)


def _convert(
    optimizers: list[Any], pieces: dict[Any, list[Piece]], weights: Path, saved: StateIndex, settings: dict[str, Any]
) -> None:
    # Experts have groups of their own only with EP, and those differ from the others in nothing else.
    dense = settings["optimizer"]["param_groups"]
    groups = [group | {"is_expert_parallel": experts} for group in dense for experts in (False, True)]
    reader = StateReader(weights, saved)
    with torch.no_grad():
        for optimizer in optimizers:
            optimizer.load_state_dict(settings | {"optimizer": {"param_groups": groups}})
            for parameter in optimizer.model_param_gbuf_map:
                _load_parameter(optimizer, parameter, pieces[parameter], reader)


def _load_parameter(optimizer: Any, parameter: Any, pieces: list[Piece], reader: StateReader) -> None:
    """Loads this rank's share of one parameter's state."""
    share = optimizer._get_model_param_range_map(parameter)["param"]
    zeros = partial(torch.zeros, share.size, device=parameter.device)
    saved_remainders = reader.has_remainders(pieces)
    state = {name: zeros(dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
    state["param"] = zeros(dtype=torch.int16 if saved_remainders else torch.float32)
    for name, tensor in state.items():
        reader.read_state(name, pieces, share.start, tensor)

    # Precision-aware Adam keeps a master weight in two halves: the rounded bf16 weight, and a signed remainder.
    wants_remainders = optimizer._get_main_param_and_optimizer_states(parameter)["param"].dtype == torch.int16
    if saved_remainders and not wants_remainders:
        upper = zeros(dtype=torch.bfloat16)
        reader.read_weights(pieces, share.start, upper)  # the model's own may have been cast or quantised
        state["param"] = ((upper.view(torch.int16).int() << 16) + state["param"]).view(torch.float32)
    elif wants_remainders and not saved_remainders:
        bits = state["param"].view(torch.int32)
        state["param"] = bits.short()
        upper = parameter.detach().view(-1)[share.start : share.end]
        upper.view(torch.int16).copy_((bits - state["param"]) >> 16)
    optimizer._set_main_param_and_optimizer_states(parameter, state)
