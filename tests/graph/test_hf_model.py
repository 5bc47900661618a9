"""`hf_model_perf` as a graph: against NeMo's own importers, transformers' defaults, and a compute node."""

import inspect
from dataclasses import fields

import fiddle as fdl
import pytest
from nemo.collections import llm
from transformers import AutoConfig, GenerationConfig

from nemo_overlap import check
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes import _hf_families, hf_model_perf
from nemo_overlap.recipes.huggingface import recipe_for_model
from tests.support.emulated import in_own_process
from tests.support.hf_models import FAMILIES, LLAMA_13B, QWEN3_235B, SMALL, saved_config
from tests.support.training import NO_OVERLAP, submitted, train

LLAMA31 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
# Models whose every field NeMo's importers read.
USUAL = {
    "llama": dict(model_type="llama", tie_word_embeddings=True, head_dim=32),
    "llama31": dict(model_type="llama", rope_scaling=LLAMA31 | {"original_max_position_embeddings": 8192}),
    "mistral": dict(model_type="mistral", sliding_window=64, head_dim=32),
    "mixtral": dict(model_type="mixtral", num_local_experts=4, router_aux_loss_coef=0.01),
    "nemotron": dict(model_type="nemotron", partial_rotary_factor=0.25, head_dim=32),
    "qwen2": dict(model_type="qwen2"),
    "qwen3": dict(model_type="qwen3", tie_word_embeddings=True),
    "qwen3_moe": dict(model_type="qwen3_moe", head_dim=128, moe_intermediate_size=32, norm_topk_prob=True),
}
# How a job runs, and not what the model computes.
OF_THE_RUN = {
    *("seq_length", "max_position_embeddings", "make_vocab_size_divisible_by", "vocab_size", "generation_config"),
    *(
        "bf16",
        "fp16",
        "params_dtype",
        "autocast_dtype",
        "use_cpu_initialization",
        "perform_initialization",
        "cp_comm_type",
    ),
    *("bias_activation_fusion", "apply_rope_fusion", "bias_dropout_fusion", "cross_entropy_fusion_impl"),
    *("moe_permute_fusion", "moe_router_fusion", "moe_grouped_gemm"),
    *("init_method", "output_layer_init_method", "embedding_init_method", "cp_comm_type"),
}


def built_with_nemos(folder):
    ours = fdl.build(hf_model_perf(model=folder, gpu="h100").model.config)
    importer = getattr(llm, recipe_for_model(folder).nemo_model).importer(f"hf://{folder}")
    importer.trust_remote_code = False
    theirs = importer.config
    names = {field.name for field in fields(theirs)} - OF_THE_RUN
    return [{name: repr(getattr(config, name)) for name in names} for config in (ours, theirs)]


@pytest.mark.ranks
@pytest.mark.parametrize("family", USUAL)
def test_each_family_is_the_model_that_nemos_importer_makes(family, tmp_path):
    config = AutoConfig.for_model(**SMALL | USUAL[family] | {"dtype": "bfloat16", "max_position_embeddings": 16384})
    config.save_pretrained(tmp_path)
    GenerationConfig().save_pretrained(tmp_path)
    ours, theirs = in_own_process(built_with_nemos, tmp_path)  # some of their fusions need Transformer Engine
    assert len(ours) > 100
    assert ours == theirs


@pytest.mark.parametrize("kind", _hf_families.FAMILIES)
def test_a_missing_field_has_the_default_of_transformers(kind):
    theirs = inspect.signature(type(AutoConfig.for_model(kind)).__init__).parameters
    ours = {
        name: value
        for name, value in _hf_families.FAMILIES[kind].defaults.items()
        if value is not None or name in theirs
    }
    assert ours == {name: theirs[name].default for name in ours}


@pytest.mark.parametrize(
    "fields", [LLAMA_13B, QWEN3_235B, *(SMALL | each for each in (*FAMILIES.values(), USUAL["mistral"]))]
)
def test_explain_and_check_make_one_plan(fields, tmp_path):
    keys = dict(gpu="b200", seq_length=8192)
    explained = resolve_before_launch(*describe(recipe_for_model(saved_config(tmp_path, fields)), user_pins(keys)))
    checked = check(hf_model_perf(tmp_path, **keys))
    assert checked.job.model == explained.job.model
    assert (checked.ok, checked.layout, checked.estimate) == (True, explained.layout, explained.estimate)


@pytest.mark.ranks
def test_the_config_travels_with_the_job(tmp_path, monkeypatch):
    path = saved_config(tmp_path, SMALL | FAMILIES["qwen3_moe"])
    recipe = hf_model_perf(model=path, rehearse=True, max_steps=6, dir=tmp_path, tp=2)
    path.unlink()
    losses = submitted(recipe, monkeypatch).losses
    assert losses[-1] < losses[0] - 0.5
    alone = train(
        hf_model_perf,
        model=saved_config(tmp_path, SMALL | FAMILIES["qwen3_moe"]),
        tp=1,
        num_gpus_per_node=1,
        **NO_OVERLAP,
    )
    assert losses[0] == pytest.approx(alone.losses[0], rel=1e-5)
