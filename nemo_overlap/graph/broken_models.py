"""Models of NeMo's that its own Megatron cannot run. Each test looks at the installed code, so a mended one passes."""

import inspect
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer.attention import SelfAttention
from nemo.collections.llm.gpt.model import gemma3
from torch.nn import functional

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.findings import Finding, error


def broken_model_errors(config: Any) -> Iterator[Finding]:
    activation = get(config, "activation_func")
    fusable = activation in (functional.gelu, functional.silu, fused_bias_geglu.quick_gelu)
    if get(config, "bias_activation_fusion") and not (fusable or isinstance(activation, fdl.Buildable)):
        name = f"{get(activation, '__module__')}.{get(activation, '__name__')}"
        repair = ", or use nemo_overlap.with_overlap(recipe)" if has_the_other_quick_gelu(config) else ""
        message = f"Megatron cannot fuse the activation function {name}, and refuses the config."
        yield error("broken-model", f"{message} Set model.config.bias_activation_fusion=False{repair}.")
    if get(config, "transformer_layer_spec") is gemma3.gemma3_layer_spec:
        taken = inspect.signature(gemma3.Gemma3SelfAttention.forward).parameters
        if missing := [name for name in inspect.signature(SelfAttention.forward).parameters if name not in taken]:
            yield error(
                "broken-model",
                f"NeMo's Gemma 3 attention lacks the argument {missing[0]}, which this Megatron passes in the first "
                "step. Give model.config.transformer_layer_spec a spec whose attention takes it.",
            )


def has_the_other_quick_gelu(config: Any) -> bool:
    """Megatron has this function twice, and fuses only the one that GPT-OSS does not name."""
    return get(config, "activation_func") is activations.quick_gelu and bool(get(config, "bias_activation_fusion"))
