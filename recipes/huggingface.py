"""Any model of a family that NeMo can build, from its Hugging Face config."""

import math
from pathlib import Path
from typing import Any

from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.recipe import HF_RECIPE, Recipe
from nemo_overlap.recipes._factory import factory_of_any_model
from nemo_overlap.recipes._hf_config import HfConfig, expert_count, is_hub_name, read_hf_config
from nemo_overlap.recipes._hf_families import FAMILIES

_PARAMETERS_A_GPU = 1.25e9  # about as in NVIDIA's runs of Llama 3
_FEWEST_GPUS, _SAMPLES_A_GPU, _SMALLEST_BATCH, _SEQ_LENGTH = 8, 4, 256, 4096
_LR = 3e-4  # NeMo's, for every size
# NeMo leaves some of these off for Mistral and Qwen.
_FUSIONS = {"bias_activation_fusion": True, "apply_rope_fusion": True, "bias_dropout_fusion": True}


def recipe_for_model(model: Any) -> Recipe:
    """Reads a config.json, a folder that holds one, or a hub name."""
    model = model.removeprefix("hf://") if isinstance(model, str) else model  # as NeMo spells a hub name
    config, model = read_hf_config(model), str(model)
    if is_hub_name(model):
        return recipe_from_config(config, tokenizer=model)
    path = Path(model).expanduser().absolute()
    folder = path if path.is_dir() else path.parent
    return recipe_from_config(config, str(folder) if (folder / "tokenizer_config.json").is_file() else None)


def recipe_from_config(config: HfConfig, tokenizer: str | None = None) -> Recipe:
    family, model = FAMILIES[config["model_type"]], _shape(config)
    gpus = max(_FEWEST_GPUS, 2 ** round(math.log2(model.parameters / _PARAMETERS_A_GPU)))
    scales_as_llama3 = (config["rope_scaling"] or {}).get("rope_type") == "llama3"
    return Recipe(
        HF_RECIPE,
        family.nemo_model,
        "Llama31Config8B" if scales_as_llama3 else family.nemo_config,
        model,
        seq_length=min(_SEQ_LENGTH, config["max_position_embeddings"]),
        gpus=gpus,
        global_batch_size=max(_SMALLEST_BATCH, _SAMPLES_A_GPU * gpus),
        lr=_LR,
        variants=(),
        model_settings=_nemo_fields(config, model),
        hf_config=config,
        tokenizer=tokenizer,
    )


def _shape(config: HfConfig) -> Model:
    vocab, layers, window = config["vocab_size"], config["num_hidden_layers"], config.get("sliding_window")
    return Model(
        layers=layers,
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        ffn=config.get("moe_intermediate_size") or config["intermediate_size"],
        vocab=vocab if vocab % 8 == 0 else math.ceil(vocab / 128) * 128,  # so that TP can divide it
        gated_mlp=config["model_type"] != "nemotron",
        experts=expert_count(config),
        experts_per_token=config.get("num_experts_per_tok", 0),
        tied_embeddings=config["tie_word_embeddings"],
        window=window or 0,
        windowed_layers=layers if window else 0,
        ends_count_as_layers=True,
    )


def _nemo_fields(config: HfConfig, model: Model) -> dict[str, Any]:
    """States all that a config.json decides, and all that a plan depends on, so that no default of a class counts."""
    kind = config["model_type"]
    fields: dict[str, Any] = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "ffn_hidden_size": config["intermediate_size"],
        "share_embeddings_and_output_weights": model.tied_embeddings,
        "layernorm_epsilon": config.get("rms_norm_eps") or config["norm_eps"],
        "init_method_std": config["initializer_range"],
        "attention_dropout": config["attention_dropout"],
        "rotary_base": config["rope_theta"],
        "rotary_percent": config.get("partial_rotary_factor", 1.0),
        "qk_layernorm": kind.startswith("qwen3"),
        "window_size": [model.window, 0] if model.window else None,
        "cp_comm_type": None,  # a plan chooses
        **(_FUSIONS if model.gated_mlp else {}),
        **_rope_fields(config["rope_scaling"]),
    }
    if kind in ("mixtral", "qwen3", "qwen3_moe"):  # their exporters read the longest context here
        fields["max_position_embeddings"] = config["max_position_embeddings"]
    if model.experts:
        fields |= {
            "num_moe_experts": model.experts,
            "moe_ffn_hidden_size": model.ffn,
            "moe_router_topk": model.experts_per_token,
            "moe_router_pre_softmax": not config.get("norm_topk_prob", True),
            "moe_aux_loss_coeff": config["router_aux_loss_coef"],
            "moe_token_dispatcher_type": "alltoall",
            "moe_grouped_gemm": kind == "qwen3_moe",
        }
    return fields


def _rope_fields(scaling: dict[str, Any] | None) -> dict[str, Any]:
    if scaling is None:
        return {}
    if scaling["rope_type"] == "linear":
        return {"seq_len_interpolation_factor": scaling["factor"]}
    return {
        "scale_factor": scaling["factor"],
        "low_freq_factor": scaling["low_freq_factor"],
        "high_freq_factor": scaling["high_freq_factor"],
        "old_context_len": int(scaling["original_max_position_embeddings"]),
    }


hf_model_perf = factory_of_any_model(HF_RECIPE, recipe_for_model)
