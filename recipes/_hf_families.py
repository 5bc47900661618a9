"""The families of Hugging Face models that NeMo can build, and the fields of each one's config.json.

The defaults are those of transformers 4.57. The fields that give a model's size have none here, and must be stated.
"""

from typing import Any, NamedTuple

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
ANY_VALUE: Any = object()


class Family(NamedTuple):
    nemo_model: str  # class names in nemo.collections.llm
    nemo_config: str
    architecture: str
    defaults: dict[str, Any]  # of the fields that we carry over
    fixed: dict[str, Any]  # fields that NeMo has only this value of


_COMMON = {
    "num_key_value_heads": None,
    "head_dim": None,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "rope_theta": 10000.0,
    "rope_scaling": None,
}
_LLAMA = _COMMON | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}
_NEMOTRON = _COMMON | {"max_position_embeddings": 4096, "norm_eps": 1e-5, "initializer_range": 0.0134}
_NEMOTRON |= {"partial_rotary_factor": 0.5}
_QWEN = _LLAMA | {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_QWEN_EXPERTS = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN_EXPERTS |= {"moe_intermediate_size": 768, "norm_topk_prob": False, "router_aux_loss_coef": 0.001}

_SWIGLU = {"hidden_act": "silu", "partial_rotary_factor": 1}
# Without use_sliding_window, which is refused like any other field that we do not know, these two say nothing.
_OF_QWEN = _SWIGLU | {"sliding_window": ANY_VALUE, "max_window_layers": ANY_VALUE}
_OF_QWEN3 = _OF_QWEN | {"use_qk_norm": True}

FAMILIES = {
    "llama": Family("LlamaModel", "LlamaConfig", "LlamaForCausalLM", _LLAMA, _SWIGLU),
    "mistral": Family("MistralModel", "MistralConfig7B", "MistralForCausalLM", _MISTRAL, _SWIGLU),
    "mixtral": Family("MixtralModel", "MixtralConfig8x7B", "MixtralForCausalLM", _MIXTRAL, _SWIGLU),
    "nemotron": Family("NemotronModel", "NemotronConfig", "NemotronForCausalLM", _NEMOTRON, {"hidden_act": "relu2"}),
    "qwen2": Family("Qwen2Model", "Qwen2Config", "Qwen2ForCausalLM", _QWEN, _OF_QWEN | {"attention_bias": True}),
    "qwen3": Family("Qwen3Model", "Qwen3Config", "Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _OF_QWEN3),
    "qwen3_moe": Family(
        "Qwen3Model", "Qwen3Config30B_A3B", "Qwen3MoeForCausalLM", _QWEN_EXPERTS, _OF_QWEN3 | {"decoder_sparse_step": 1}
    ),
}

# Fields that say how a model was saved, is tokenised or generates, and nothing of what it computes.
NOT_OF_THE_ARCHITECTURE = {
    *("model_type", "dtype", "torch_dtype", "use_bfloat16", "use_cache", "pretraining_tp", "is_llama_config"),
    *("tokenizer_class", "transformers.js_config", "attn_implementation", "gradient_checkpointing", "name_or_path"),
    *("return_dict", "output_hidden_states", "output_attentions", "output_router_logits", "torchscript", "is_decoder"),
    *("id2label", "label2id", "finetuning_task", "task_specific_params", "problem_type", "prefix", "unsloth_fixed"),
    *("max_length", "min_length", "max_new_tokens", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "cache_implementation"),
    *("max_sequence_length", "seq_length", "chunk_size_feed_forward"),
}
