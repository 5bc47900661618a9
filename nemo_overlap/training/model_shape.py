"""Reads a model's shape off NeMo's config, in a recipe or in the live trainer."""

import math

from nemo.collections import llm
from nemo.collections.llm.gpt.model.base import gpt_forward_step

from nemo_overlap.mcore.access import get, is_a
from nemo_overlap.mcore.model_shape import shape_of
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.model import Model
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.layer_spec import builds_layers_alike

# The GPT-2 vocabulary, padded: what NeMo's data modules use when they are given no tokenizer.
_DEFAULT_VOCAB = 50304


def read_model(configs: NemoConfigs) -> Model:
    config = configs.config
    vocab = get(config, "vocab_size") or _padded_default_vocab(configs)
    return shape_of(config, vocab, _is_standard_transformer(configs), builds_layers_alike(config))


def _is_standard_transformer(configs: NemoConfigs) -> bool:
    return (
        is_a(configs.config, llm.GPTConfig)
        and get(configs.config, "forward_step_fn") is gpt_forward_step  # an embedding model has no logits
        and not is_a(configs.config, llm.Gemma2Config)  # its own attention writes out the scores
        and not get(configs.config, "is_hybrid_model")
        and not get(configs.config, "heterogeneous_block_specs")
        and not get(configs.config, "heterogeneous_layers_config_encoded_json")
        and not get(configs.optimizer, "optimizer_cpu_offload")
    )


def _padded_default_vocab(configs: NemoConfigs) -> int:
    tp = max(1, configs.read(*Layout.tp.targets) or 1)
    return math.ceil(_DEFAULT_VOCAB / tp) * tp
