"""Megatron's own layers, adjusted for what Transformer Engine's do on a GPU."""

import copy
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset

_SEED = 1234


def cpu_layer_spec(config: Any, vp_stage: int | None = None) -> Any:
    """NeMo calls this just before it builds each model chunk."""
    model_parallel_cuda_manual_seed(_SEED)  # NeMo does that only where it sees a GPU
    torch.manual_seed(_SEED)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization=config.normalization)
    spec.module = _Layer
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config, vp_stage), layer_norm=_Norm)


def _without(config: Any, flag: str) -> Any:
    changed = copy.copy(config)
    setattr(changed, flag, False)
    return changed


class _Norm:
    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5) -> Any:
        norm = WrappedTorchNorm(_without(config, "sequence_parallel"), hidden_size, eps).to(config.params_dtype)
        for parameter in norm.parameters():
            # Each TP rank sees only its own tokens; this mark makes Megatron add up their gradients.
            parameter.sequence_parallel = config.sequence_parallel
        return norm


class _Layer(TransformerLayer):
    def __init__(self, config: Any, layer_number: int, vp_stage: int | None = None, **others: Any) -> None:
        # Weights depend on the layer's place in the whole model, so that every pipeline starts from the same ones.
        place = layer_number + get_transformer_layer_offset(config, vp_stage)
        torch.manual_seed(_SEED + place)
        super().__init__(config=config, layer_number=layer_number, vp_stage=vp_stage, **others)
        torch.manual_seed(_SEED - place)  # for the output layer, which follows the last
        for module in self.modules():
            if isinstance(module, ColumnParallelLinear):  # only the output layer has buffers to defer into
                module.config = _without(module.config, "defer_embedding_wgrad_compute")
