"""Puts our attention into whatever layer spec a model has."""

import copy
from typing import Any

from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from nemo_overlap.mcore.access import get
from nemo_overlap.training.context.attention import ContextParallelAttention, unsupported
from nemo_overlap.training.layer_spec import build_spec


class WithContextAttention:
    """A `transformer_layer_spec` for NeMo's GPTConfig: the `original`, with its core attention replaced."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @classmethod
    def around(cls, config: Any) -> "WithContextAttention":
        if (original := get(config, "transformer_layer_spec")) is None:
            raise unsupported(f"{type(config).__name__}, which has no transformer_layer_spec", "Use a GPT model")
        return cls(original)

    def __call__(self, config: Any, vp_stage: int | None = None) -> Any:
        spec = build_spec(self.original, config, vp_stage)
        if isinstance(spec, TransformerBlockSubmodules):
            return _replaced(spec, ["layer_specs"], [_in_layer(layer) for layer in spec.layer_specs])
        return _in_layer(spec)


def _in_layer(layer: Any) -> Any:
    path = ["submodules", "self_attention", "submodules", "core_attention"]
    core = layer
    for name in path:
        core = get(core, name)
    if isinstance(core, ModuleSpec):
        core = core.module
    # Any other class, a subclass too, computes something of its own, which ours would silently drop.
    if core not in (DotProductAttention, TEDotProductAttention, ContextParallelAttention):
        found = f"a layer whose core attention is {get(core, '__name__', core)}"
        raise unsupported(found, "Use Megatron's local or Transformer Engine layer spec")
    return _replaced(layer, path, ContextParallelAttention)


def _replaced(node: Any, path: list[str], value: Any) -> Any:
    """Returns a copy of `node` with `value` at `path`. The user's spec may be shared with other models."""
    if not path:
        return value
    changed = copy.copy(node)
    setattr(changed, path[0], _replaced(getattr(node, path[0]), path[1:], value))
    return changed
