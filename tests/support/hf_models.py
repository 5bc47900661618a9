"""Tiny models of each family, as transformers saves them."""

import json

SMALL = dict(vocab_size=49152, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
SMALL |= dict(num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.2, rope_theta=500.0)
LLAMA3_SCALING = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.5, high_freq_factor=3.0)
LLAMA3_SCALING |= dict(original_max_position_embeddings=16)
EXPERTS = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32)
# Each has what NeMo's own importer would drop.
FAMILIES = {
    "llama": dict(model_type="llama", rope_scaling=LLAMA3_SCALING, head_dim=32, vocab_size=49153),
    "linear": dict(model_type="llama", rope_scaling={"rope_type": "linear", "factor": 4.0}),
    "mistral": dict(model_type="mistral", sliding_window=None, tie_word_embeddings=True),
    "mixtral": dict(model_type="mixtral", num_local_experts=4, tie_word_embeddings=True),
    "nemotron": dict(model_type="nemotron", partial_rotary_factor=0.25),
    "qwen2": dict(model_type="qwen2", tie_word_embeddings=True),
    "qwen3": dict(model_type="qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3_moe": dict(model_type="qwen3_moe", norm_topk_prob=False, **EXPERTS),
}
QWEN3_235B = dict(model_type="qwen3_moe", vocab_size=151936, hidden_size=4096, intermediate_size=12288, head_dim=128)
QWEN3_235B |= dict(num_hidden_layers=94, num_attention_heads=64, moe_intermediate_size=1536, norm_topk_prob=True)
LLAMA_13B = dict(model_type="llama", vocab_size=32000, hidden_size=5120, intermediate_size=13824)
LLAMA_13B |= dict(num_hidden_layers=40, num_attention_heads=40, max_position_embeddings=4096)


def saved_config(folder, fields):
    (path := folder / "config.json").write_text(json.dumps(fields))
    return path
