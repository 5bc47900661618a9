"""The models of our recipes as fields of Bridge's GPTModelProvider, so that both frameworks train the same model.

The figures are those of NeMo 2.7's config classes, which a test holds them against. Bridge has no such classes, and
its own recipes fetch a model's shape from Hugging Face's hub.
"""

from typing import Any

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.recipe import Recipe

Fields = dict[str, Any]  # an activation function is given by its name

_GPT3: Fields = {"bias_activation_fusion": True}
_ROTARY: Fields = {"position_embedding_type": "rope", "add_bias_linear": False}
_SWIGLU = _ROTARY | {"activation_func": "silu", "normalization": "RMSNorm"}
_FUSED = _SWIGLU | {"bias_activation_fusion": True, "bias_dropout_fusion": True, "apply_rope_fusion": True}
_LLAMA = _FUSED | {"persist_layer_norm": True}
_LLAMA3 = _LLAMA | {"rotary_base": 500_000}
_LLAMA31 = _LLAMA3 | {"rope_scaling": True, "rope_scaling_factor": 8.0}
_MIXTRAL = _FUSED | {"rotary_base": 1e6, "masked_softmax_fusion": False, "moe_aux_loss_coeff": 0.01}
_MIXTRAL |= {"moe_token_dispatcher_type": "alltoall"}
_NEMOTRON = _ROTARY | {"activation_func": "squared_relu", "layernorm_zero_centered_gamma": True, "rotary_percent": 0.5}
_NEMOTRON |= {"persist_layer_norm": True, "apply_rope_fusion": True}

_BY_NEMOS_CLASS: dict[str, Fields] = {
    "GPTConfig5B": _GPT3,
    "GPTConfig20B": _GPT3,
    "GPTConfig175B": _GPT3 | {"layernorm_zero_centered_gamma": True},
    "Llama3Config8B": _LLAMA3 | {"init_method_std": 0.01},
    "Llama3Config70B": _LLAMA3 | {"init_method_std": 0.008944},
    **dict.fromkeys(("Llama31Config8B", "Llama31Config70B", "Llama31Config405B"), _LLAMA31),
    **dict.fromkeys(("MixtralConfig8x7B", "MixtralConfig8x22B"), _MIXTRAL),
    "Nemotron3Config8B": _NEMOTRON | {"init_method_std": 0.01},
    "Nemotron3Config22B": _NEMOTRON | {"init_method_std": 0.008},
    "Nemotron4Config15B": _NEMOTRON | {"init_method_std": 0.0134},
    "Nemotron4Config340B": _NEMOTRON | {"init_method_std": 0.0063},
    # A config.json states the rest of these.
    "LlamaConfig": _LLAMA,
    "NemotronConfig": _NEMOTRON,
    "Qwen2Config": _SWIGLU | {"add_qkv_bias": True},
    **dict.fromkeys(("MistralConfig7B", "Qwen3Config", "Qwen3Config30B_A3B"), _SWIGLU),
}
_FIXED_IN_MEGATRON = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}  # of Llama 3.1's scaling


def model_fields(recipe: Recipe) -> Fields:
    """Returns all but the model's sizes, which a rehearsal changes."""
    fields = _BY_NEMOS_CLASS[recipe.nemo_config] | recipe.model_settings
    fields.pop("max_position_embeddings", None)  # only NeMo's exporters read it
    if "scale_factor" in fields:
        fields["rope_scaling_factor"] = fields.pop("scale_factor")
    for name, fixed in _FIXED_IN_MEGATRON.items():
        if (stated := fields.pop(name, fixed)) != fixed:
            message = f"The model scales its positions with {name}={stated}, and Bridge's Megatron only with {fixed}."
            raise JobError(error("unsupported-model", f"{message} Train it with NeMo."))
    return {"hidden_dropout": recipe.dropout, "attention_dropout": recipe.dropout} | fields
