"""Preflight changes only what it must."""

import copy
import json

import pytest

from benchmarks.sweep import REAL_DATA
from nemo_overlap.graph.pieces import require_configs
from nemo_overlap.mcore.access import explicit_arguments, get
from nemo_overlap.preflighting import changes
from nemo_overlap.preflighting.submit import submit
from nemo_overlap.recipes import gpt3_5b_perf, llama3_8b_perf, mixtral_8x7b_perf, nemotron3_8b_perf
from tests.support import sabotage

pytestmark = pytest.mark.ranks

FAMILIES = (gpt3_5b_perf, llama3_8b_perf, mixtral_8x7b_perf, nemotron3_8b_perf)
SIZE = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels vocab_size seq_length"
LAYOUT = "tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size"
CHANGED_BY_A_REHEARSAL = {
    "config": f"""{SIZE} num_moe_experts hidden_dropout attention_dropout params_dtype bf16 use_cpu_initialization
        transformer_layer_spec apply_rope_fusion bias_activation_fusion bias_dropout_fusion masked_softmax_fusion
        cross_entropy_loss_fusion cross_entropy_fusion_impl persist_layer_norm layernorm_zero_centered_gamma
        gradient_accumulation_fusion deallocate_pipeline_outputs moe_permute_fusion moe_router_fusion""",
    "strategy": f"""{LAYOUT} context_parallel_size expert_model_parallel_size sequence_parallel
        process_group_backend""",
    "ddp": "average_in_collective grad_reduce_in_fp32",
    "optimizer": "lr bf16 use_precision_aware_optimizer",
}
NAMES = [(part, name) for part, names in CHANGED_BY_A_REHEARSAL.items() for name in names.split()]


def differences(one, other):
    pairs = {part: (getattr(require_configs(one), part), getattr(require_configs(other), part)) for part, _ in NAMES}
    return {
        (part, name)
        for part, (first, second) in pairs.items()
        for name in {*explicit_arguments(first), *explicit_arguments(second)} - {"ddp"}
        if explicit_arguments(first).get(name, get(first, name))
        != explicit_arguments(second).get(name, get(second, name))
    }


def test_the_list_is_all_that_a_rehearsal_changes():
    changed = [differences(factory(gpu="h100"), factory(rehearse=True)) for factory in FAMILIES]
    assert set().union(*changed) == set(NAMES)


@pytest.mark.parametrize("factory", FAMILIES)
def test_preflight_edits_none_of_them_nor_any_other(factory):
    recipe = factory(gpu="h100", **REAL_DATA, restore_from="/models/start")
    edited = copy.deepcopy(recipe)
    changes.edit_recipe(edited, submit(recipe, None, {}).plan)
    assert (edited.model, edited.optim) == (recipe.model, recipe.optim)
    assert (edited.trainer.strategy, edited.trainer.plugins) == (recipe.trainer.strategy, recipe.trainer.plugins)
    assert edited.data != recipe.data


def test_the_running_job_has_the_gpu_recipes_value_for_each(preflight, tmp_path):
    recipe = nemotron3_8b_perf(gpu="h100")
    assert preflight(recipe, (sabotage.WriteSettings, NAMES, str(tmp_path / "live"))).ok
    configs = require_configs(recipe)
    expected = {f"{part}.{name}": sabotage.shown(get(getattr(configs, part), name)) for part, name in NAMES}
    # What NeMo and Megatron derive on any GPU: from the precision, the shape, the backend, and finding Apex.
    expected |= {
        "config.params_dtype": "torch.bfloat16",
        "config.bf16": "True",
        "config.num_query_groups": "32",
        "config.kv_channels": "128",
        "config.gradient_accumulation_fusion": "True",
        "strategy.process_group_backend": "nccl",
    }
    assert json.loads((tmp_path / "live").read_text()) == expected


@pytest.mark.parametrize(("split", "micro_batches"), [("even", [4, 8]), ("Et*9|t*9|t*9|t*5L", [6, 8])])
def test_the_shorter_step_keeps_the_peak(preflight, split, micro_batches):
    keys = dict(gpu="h100", tp=2, pp=2, vp=2, pipeline_split=split, micro_batch_size=1, global_batch_size=32)
    deferring = dict(defer_embedding_wgrad_compute=True, wgrad_deferral_limit=5)
    short = preflight(nemotron3_8b_perf(**keys, **deferring))
    whole = preflight(nemotron3_8b_perf(**keys, **deferring), (sabotage.RunWholeSteps,))
    assert [rank.micro_batches for rank in short.ranks] == micro_batches
    assert short.plan.layout.micro_batches(short.plan.job) == 16
    peaks = [stage.peak_memory_gib for stage in whole.stages]
    assert [rank.peak_memory_gib for rank in short.ranks] == pytest.approx(peaks, rel=2e-3)


def test_the_users_folder_and_recipe_are_left_alone(preflight, tmp_path):
    (checkpoints := tmp_path / "llama3_8b_perf/checkpoints/step=1-last").mkdir(parents=True)
    (record := tmp_path / "llama3_8b_perf/overlap_run.json").write_text("not to be read")
    recipe = llama3_8b_perf(gpu="h100", **REAL_DATA | {"dir": tmp_path}, restore_from="/nowhere")
    recipe.log.ckpt.dirpath = str(checkpoints.parent)
    before, files = copy.deepcopy(recipe), sorted(tmp_path.rglob("*"))
    result = preflight(recipe)
    assert (result.ok, result.ranks[0].saved) == (True, True)
    assert (recipe, sorted(tmp_path.rglob("*")), record.read_text()) == (before, files, "not to be read")
