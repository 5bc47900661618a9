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

NEEDS_A_GPU = (
    *("apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion", "cross_entropy_loss_fusion"),
    *("masked_softmax_fusion", "persist_layer_norm", "layernorm_zero_centered_gamma"),
    *("use_transformer_engine_full_layer_spec", "moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"),
    "deallocate_pipeline_outputs",  # gloo may still be sending the output that this frees
)


def cpu_layer_spec(config: Any, vp_stage: int | None = None, *, seed: int) -> Any:
    """Returns Megatron's own layers, adjusted for what Transformer Engine's do on a GPU.

    The framework calls this just before it builds each model chunk, embedding first.
    """
    torch.manual_seed(seed)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization=config.normalization)
    if config.qk_layernorm:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = _Norm
    spec.module, spec.params = SeededLayer, {"seed": seed}
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    seed_after_the_layers(config, vp_stage, seed)
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config, vp_stage), layer_norm=_Norm)


def seed_after_the_layers(config: Any, vp_stage: int | None, seed: int) -> None:
    """Seeds the output layer as the last layer would, in a chunk that has no layer and no embedding."""
    offset = get_transformer_layer_offset(config, vp_stage)
    if offset == config.num_layers:
        torch.manual_seed(10_000 * (1000 * seed + offset))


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


class SeededLayer(TransformerLayer):
    """A layer whose first weights depend only on its place in the whole model, and so not on the layout."""

    def __init__(self, config: Any, layer_number: int, seed: int, vp_stage: int | None = None, **others: Any) -> None:
        seed = 1000 * seed + layer_number + get_transformer_layer_offset(config, vp_stage)
        torch.manual_seed(seed)
        super().__init__(config=config, layer_number=layer_number, vp_stage=vp_stage, **others)
        for index, weights in _mlp_weights(self.mlp).items():
            torch.manual_seed(100 * seed + index)
            _draw_mlp(*weights, config)
        torch.manual_seed(10_000 * seed)  # for the output layer, which follows the last
        for module in self.modules():
            if isinstance(module, ColumnParallelLinear):  # only the output layer has buffers to defer into
                module.config = _without(module.config, "defer_embedding_wgrad_compute")


def _mlp_weights(mlp: Any) -> dict[int, tuple[Any, Any]]:
    """Finds the two weights of the MLP, or of each of this rank's experts by its index."""
    experts = getattr(mlp, "experts", None)
    if experts is None:
        return {0: (mlp.linear_fc1.weight, mlp.linear_fc2.weight)}
    if hasattr(experts, "local_experts"):
        pairs = [(each.linear_fc1.weight, each.linear_fc2.weight) for each in experts.local_experts]
    else:  # grouped
        names = [f"weight{place}" for place in range(experts.num_local_experts)]
        pairs = [(getattr(experts.linear_fc1, name), getattr(experts.linear_fc2, name)) for name in names]
    return dict(zip(mlp.local_expert_indices, pairs, strict=True))


@torch.no_grad()  # type: ignore[untyped-decorator]
def _draw_mlp(first: Any, second: Any, config: Any) -> None:
    """Draws the whole MLP's weights, and keeps this rank's slice.

    Megatron's own draw depends on EP, and for a gated MLP on TP: each rank holds a slice of both its halves.
    """
    hidden, width = config.hidden_size, config.ffn_hidden_size
    group = get_tensor_model_parallel_group_if_none(None, is_expert=bool(config.num_moe_experts))
    up = config.init_method(torch.empty(2 if config.gated_linear_unit else 1, width, hidden))
    down = config.output_layer_init_method(torch.empty(hidden, width))
    first.copy_(up.chunk(group.size(), dim=1)[group.rank()].reshape(-1, hidden))
    second.copy_(down.chunk(group.size(), dim=1)[group.rank()])
