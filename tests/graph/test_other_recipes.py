"""`check` and `with_overlap` on recipes that are not ours."""

import copy

import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.collections.llm.recipes.precision import mixed_precision
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import CommOverlapCallback, JobError, check, with_overlap
from nemo_overlap.graph.pieces import callbacks_of
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.plans import codes, message
from tests.support.training import train


def stock_70b(**arguments):
    return llm.llama3_70b.pretrain_recipe(**{"num_nodes": 8, "performance_mode": True} | arguments)


def test_the_stock_70b_recipe_is_refused_until_it_gets_our_callback():
    recipe = stock_70b()
    untouched = copy.deepcopy(recipe)
    assert codes(check(recipe, gpu="h100"), "error") == {"deferral-not-exact"}
    assert recipe == untouched

    plan = check(with_overlap(recipe), gpu="H100")
    assert plan.ok
    assert (plan.settings["defer_embedding_wgrad_compute"], plan.settings["wgrad_deferral_limit"]) == (True, 22)
    assert (len(callbacks_of(recipe, CommOverlapCallback)), callbacks_of(recipe, MegatronCommOverlapCallback)) == (
        1,
        [],
    )
    assert ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(recipe)) == recipe
    assert with_overlap(copy.deepcopy(recipe)) == recipe


def test_the_hard_wired_preset_is_pointed_out_and_replaced():
    recipe = stock_70b()
    recipe.trainer.plugins = mixed_precision.bf16_with_fp8_mixed()
    assert "GPU b200, precision fp8" in message(check(recipe, gpu="b200"), "table-mismatch")
    plan = check(with_overlap(recipe, bucket_size="64M"), gpu="b200")
    assert "on b200 in fp8" in plan.reasons["tp_comm_overlap_cfg"]
    assert (plan.layout.tp, plan.settings["bucket_size"]) == (4, 64 * 1024**2)


def set_path(recipe, path, value):
    *parents, name = path.split(".")
    for parent in parents:
        recipe = getattr(recipe, parent)
    setattr(recipe, name, value)


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        ("trainer.strategy.tensor_model_parallel_size", 3, "heads-by-tp"),
        ("trainer.strategy.pipeline_model_parallel_size", 7, "layers-by-pipeline"),
        ("trainer.strategy.tensor_model_paralel_size", 2, "unknown-key"),
        ("trainer.num_nodes", 1, "gpus-by-layout"),
        ("data.global_batch_size", 7, "batch-by-dp"),
        ("data.seq_length", 4096, "seq-length-mismatch"),
        ("trainer.plugins", mixed_precision.bf16_with_mxfp8_mixed(), "mxfp8-reuses-gradient-buffer"),
        ("trainer.plugins", mixed_precision.bf16_with_fp8_subchannel_scaling_mixed(), "tp-overlap-quantiser"),
        ("trainer.plugins", mixed_precision.bf16_with_fp8_current_scaling_mixed(), "tp-overlap-two-precisions"),
        ("trainer.strategy.fsdp", "megatron", "fsdp-companions"),
        ("model.config.cuda_graph_impl", "local", "cuda-graphs-companions"),
        ("trainer.strategy.ckpt_optim_fully_reshardable", True, "reshardable-with-buckets"),
        ("model.config.cp_comm_type", "a2a+p2p", "cp-hierarchy-missing"),
    ],
)
def test_what_stock_nemo_accepts(path, value, code):
    recipe = stock_70b()
    set_path(recipe, path, value)
    assert code in codes(check(recipe, gpu="b200"), "error")


def test_a_misspelt_setting_is_matched_in_our_recipes_too():
    recipe = llama3_70b_perf()
    recipe.trainer.strategy.tensor_model_paralel_size = 2
    assert "Did you mean tensor_model_parallel_size?" in message(check(recipe), "unknown-key")


def test_deferral_at_pp_1_in_a_stock_recipe():
    recipe = llm.llama31_8b.pretrain_recipe(performance_mode=True)
    assert "deferral-needs-pp" in codes(check(recipe, gpu="h200"), "error")
    assert "deferral-needs-pp" in codes(check(with_overlap(recipe), gpu="h200"), "warning")


@pytest.mark.parametrize(
    "name",
    [
        "llama3_8b",
        "qwen3_8b",
        "qwen3_30b_a3b",
        "qwen25_7b",
        "nemotron4_15b",
        "gemma2_9b",
        "deepseek_v2_lite",
        "mamba2_8b",
    ],
)
def test_other_stock_recipes_raise_no_false_alarm(name):
    recipe = getattr(llm, name).pretrain_recipe()
    assert codes(check(recipe, gpu="b300"), "error") == set()
    assert codes(check(with_overlap(recipe), gpu="b300"), "error") == set()


@pytest.mark.parametrize(("packed", "padded"), [(False, False), (True, False), (True, True)])
def test_fine_tuning_overlaps_tp_only_with_batches_of_one_length(packed, padded):
    recipe = llm.llama3_70b.finetune_recipe(peft_scheme="lora", packed_sequence=packed)
    recipe.trainer.strategy.sequence_parallel = True
    recipe.data.dataset_kwargs = {"pad_to_max_length": padded}
    assert check(with_overlap(recipe), gpu="h100").ok
    plan = check(with_overlap(recipe, tp_comm_overlap=True), gpu="h100")
    assert (plan.ok, plan.settings["tp_comm_overlap"]) == (True, padded)


@pytest.mark.ranks
def test_an_adopted_recipe_trains_with_overlap():
    def as_if_it_were_stock(recipe):
        others = [
            callback for callback in recipe.trainer.callbacks if callback.__fn_or_cls__ is not CommOverlapCallback
        ]
        recipe.trainer.callbacks = [
            run.Config(MegatronCommOverlapCallback, defer_embedding_wgrad_compute=False),
            *others,
        ]
        with_overlap(recipe)

    issued = train(llama3_70b_perf, as_if_it_were_stock, num_gpus_per_node=2, pp=1, max_steps=2).issued
    assert issued["asynchronous gradient reduce-scatters"] > 0


def test_what_is_no_job_is_refused():
    with pytest.raises(JobError, match="not-megatron"):
        check(run.Partial(print))
    with pytest.raises(JobError, match="Did you mean bucket_size"):
        with_overlap(stock_70b(), bucketsize=1)
    recipe = stock_70b()
    recipe.trainer.strategy.context_parallel_size = 0
    with pytest.raises(JobError, match="cp=0"):
        check(recipe)


def test_fine_tuning_with_cp_needs_a_loss_for_each_token():
    recipe = llm.llama3_8b.finetune_recipe(peft_scheme=None)
    recipe.trainer.strategy.context_parallel_size = 2
    recipe.model.config.calculate_per_token_loss = False
    assert "cp-fine-tuning" in codes(check(recipe, gpu="h100"), "error")
    recipe.model.config.calculate_per_token_loss = True
    assert "cp-fine-tuning" not in codes(check(recipe, gpu="h100"))
