"""Tells Megatron's own layers from Transformer Engine's, by what a model's layer spec is."""

import functools
import inspect
from typing import Any

import fiddle as fdl
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from nemo.collections.llm.gpt.model import base as gpt
from nemo.collections.llm.t5.model import t5

from nemo_overlap.mcore.access import explicit_arguments, get

_MAKE_LOCAL_LAYERS = (get_gpt_layer_local_spec, gpt.local_layer_spec, t5.local_layer_spec)
_KNOWN_PACKAGES = ("nemo", "megatron", "nemo_overlap")


def has_local_layers(config: Any) -> bool:
    """Tells whether a model's config names Megatron's own layers.

    A user's own function needs the built config. So a recipe counts as having TE's layers, and the trainer finds out.
    """
    spec = get(config, "transformer_layer_spec")
    spec = get(spec, "original", spec)  # our context-parallel attention wraps it
    if isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        return _is_local(spec)
    function = _function_of(spec)
    if function in _MAKE_LOCAL_LAYERS:
        return True
    package = get(function, "__module__", "").partition(".")[0]
    if function is None or package in _KNOWN_PACKAGES or not isinstance(config, gpt.GPTConfig):
        return False
    first_chunk = 0 if get(config, "virtual_pipeline_model_parallel_size") else None
    return _is_local(build_spec(spec, config, first_chunk))


def builds_layers_alike(config: Any) -> bool:
    """Tells whether the spec is one of NeMo's that give every layer experts, whatever `moe_layer_freq` says."""
    spec = get(config, "transformer_layer_spec")
    spec = get(spec, "original", spec)
    if isinstance(spec, fdl.Buildable):  # an emulated job's, which hands on the model's own
        spec = explicit_arguments(spec).get("own", spec)
    function = _function_of(spec)
    is_a_rehearsals = get(function, "__module__", "").startswith("nemo_overlap.rehearsal")
    return is_a_rehearsals or function in (
        gpt.default_layer_spec,
        gpt.transformer_engine_layer_spec,
        gpt.local_layer_spec,
    )


def build_spec(spec: Any, config: Any, vp_stage: int | None) -> Any:
    """Calls a `transformer_layer_spec` as NeMo does."""
    if isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        return spec
    if "vp_stage" in inspect.signature(spec).parameters:
        return spec(config, vp_stage=vp_stage)
    return spec(config)


def _function_of(spec: Any) -> Any:
    if isinstance(spec, fdl.Buildable):
        return fdl.get_callable(spec)
    return spec.func if isinstance(spec, functools.partial) else spec


def _is_local(spec: Any) -> bool:
    layers = spec.layer_specs if isinstance(spec, TransformerBlockSubmodules) else [spec]
    attentions = (get(get(layer, "submodules"), "self_attention") for layer in layers)
    return any(get(get(attention, "submodules"), "linear_qkv") is ColumnParallelLinear for attention in attentions)
