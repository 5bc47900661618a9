"""A rehearsal's layers, whose first weights are the same in every layout."""

import copy
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from nemo.collections.llm.gpt.model.base import default_layer_spec


def cpu_layer_spec(config: Any, vp_stage: int | None = None, *, seed: int) -> Any:
    """Returns Megatron's own layers, adjusted for what Transformer Engine's do on a GPU.

    NeMo calls this just before it builds each model chunk, embedding first.
    """
    torch.manual_seed(seed)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization=config.normalization)
    spec.module, spec.params = _Layer, {"seed": seed}
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config, vp_stage), layer_norm=_Norm)


def emulated_layer_spec(config: Any, vp_stage: int | None = None, *, seed: int) -> Any:
    """Returns the layers that NeMo gives the GPU job, which start from the weights of a plain rehearsal."""
    torch.manual_seed(seed)
    spec = default_layer_spec(config, vp_stage)
    spec.module, spec.params = _Layer, {"seed": seed}
    return spec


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
    """A layer whose first weights depend only on its place in the whole model, and so not on the layout."""

    def __init__(self, config: Any, layer_number: int, seed: int, vp_stage: int | None = None, **others: Any) -> None:
        seed = 1000 * seed + layer_number + get_transformer_layer_offset(config, vp_stage)
        torch.manual_seed(seed)
        super().__init__(config=config, layer_number=layer_number, vp_stage=vp_stage, **others)
        experts = getattr(self.mlp, "experts", None)
        mlps = {0: self.mlp}
        if experts:
            mlps = dict(zip(self.mlp.local_expert_indices, experts.local_experts, strict=True))
        for index, mlp in mlps.items():
            torch.manual_seed(100 * seed + index)
            _draw_mlp(mlp, config)
        torch.manual_seed(10_000 * seed)  # for the output layer, which follows the last
        for module in self.modules():
            if isinstance(module, ColumnParallelLinear):  # only the output layer has buffers to defer into
                module.config = _without(module.config, "defer_embedding_wgrad_compute")


@torch.no_grad()  # type: ignore[untyped-decorator]
def _draw_mlp(mlp: Any, config: Any) -> None:
    """Draws the whole MLP's weights, and keeps this rank's slice.

    Megatron's own draw depends on EP, and for a gated MLP on TP: each rank holds a slice of both its halves.
    """
    hidden, width = config.hidden_size, config.ffn_hidden_size
    group = get_tensor_model_parallel_group_if_none(None, is_expert=bool(config.num_moe_experts))
    up = config.init_method(torch.empty(2 if config.gated_linear_unit else 1, width, hidden))
    down = config.output_layer_init_method(torch.empty(hidden, width))
    mlp.linear_fc1.weight.copy_(up.chunk(group.size(), dim=1)[group.rank()].reshape(-1, hidden))
    mlp.linear_fc2.weight.copy_(down.chunk(group.size(), dim=1)[group.rank()])
