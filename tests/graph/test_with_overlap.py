"""The keys and the search that `with_overlap` gives a recipe which is not ours."""

import copy
import pkgutil
import re

import fiddle as fdl
import nemo_run as run
import pytest
from nemo.collections import llm
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import JobError, check, with_overlap
from nemo_overlap.graph.pieces import note_of
from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.keys import KEYS
from nemo_overlap.recipes import llama3_8b_perf
from nemo_overlap.training.synthetic_data import ResumableMockData
from tests.support.emulated import in_own_process
from tests.support.plans import codes, message
from tests.support.training import on_node, run_recipe
from tests.support.tunings import conducted, with_a_better_way


def llama(**arguments):
    return llm.llama3_8b.pretrain_recipe(**arguments)


def qwen():
    return llm.qwen3_30b_a3b.pretrain_recipe(num_nodes=16, global_batch_size=1024)


def speed(plan):
    return plan.estimate["tokens_per_s_per_gpu"]


@pytest.mark.parametrize(("make", "at_least"), [(qwen, 4), (lambda: llm.qwen3_32b.pretrain_recipe(num_nodes=16), 2)])
def test_a_slow_layout_is_pointed_out_and_the_line_gets_the_speed(make, at_least):
    for recipe in (make(), with_overlap(make())):
        slow = check(recipe, gpu="b200")
        said = message(slow, "faster-layout")
        fast = check(with_overlap(recipe, layout="auto"), gpu="b200")
        assert "with_overlap(recipe, layout='auto')" in said
        assert f"{fast.layout} at" in said and f"{speed(fast) / speed(slow):.2f} times" in said
        assert speed(fast) > at_least * speed(slow)
        assert codes(fast) == set()


def stock_recipes():
    modules = (getattr(llm.recipes, each.name, None) for each in pkgutil.iter_modules(llm.recipes.__path__))
    for module in modules:
        if hasattr(module, "pretrain_recipe") and module.__name__.split(".")[-1].startswith(
            ("llama3", "qwen3", "mi", "ne")
        ):
            try:
                yield module.__name__, module.pretrain_recipe()
            except (AssertionError, NotImplementedError, TypeError):
                continue


def test_no_stock_recipe_gets_slower():
    compared = 0
    for name, recipe in stock_recipes():
        if before := speed(stock := check(recipe, gpu="h100")):
            kept = speed(check(with_overlap(recipe), gpu="h100"))
            assert kept >= before, name
            if stock.ok:
                assert speed(check(with_overlap(recipe, layout="auto"), gpu="h100")) >= kept, name
            compared += 1
    assert compared > 25


def test_the_node_searches_for_its_own_gpu(monkeypatch):
    def loaded_on(name, capability, gib):
        monkeypatch.setattr("nemo_overlap.node.boot.probe", lambda: Probe(name, capability, gib * 1024, 8, None))
        recipe = with_overlap(llm.qwen3_32b.pretrain_recipe(num_nodes=4), layout="auto")
        executor = run.SlurmExecutor(account="a", tunnel=run.LocalTunnel(job_dir="/jobs"), nodes=4, ntasks_per_node=8)
        executor.gpus_per_node, executor.exclusive = 8, True
        strategy = on_node(recipe, monkeypatch, executor).trainer.strategy
        return strategy.tensor_model_parallel_size, strategy.pipeline_model_parallel_size

    def planned_for(gpu):
        layout = check(with_overlap(llm.qwen3_32b.pretrain_recipe(num_nodes=4), layout="auto"), gpu=gpu).layout
        return layout.tp, layout.pp

    assert loaded_on("NVIDIA H100 80GB HBM3", (9, 0), 80) == planned_for("h100")
    assert loaded_on("NVIDIA B300", (10, 3), 268) == planned_for("b300") != planned_for("h100")


@pytest.mark.parametrize("saved", [False, True])
def test_a_key_or_a_later_override_stays_while_the_rest_is_searched(saved):
    recipe = with_overlap(qwen(), layout="auto", ep=4)
    recipe.trainer.strategy.context_parallel_size = 2
    if saved:
        recipe = ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(recipe))
    plan = check(recipe, gpu="b200")
    assert (plan.ok, plan.layout.ep, plan.layout.cp) == (True, 4, 2)
    assert [plan.origins[name] for name in ("ep", "cp", "tp")] == ["user", "user", "estimated"]


def test_a_search_leaves_what_would_break_the_recipe():
    packed = with_overlap(llm.llama3_70b.finetune_recipe(packed_sequence=True), layout="auto")
    assert {"cp", "micro_batch_size"}.isdisjoint(note_of(packed).searched)
    uneven = with_overlap(llm.deepseek_v3.pretrain_recipe(), layout="auto")
    assert {"pp", "vp", "recompute"}.isdisjoint(note_of(uneven).searched)


VALUES = dict(num_nodes=2, num_gpus_per_node=4, global_batch_size=64, seq_length=2048, precision="fp8", gpu="h200")
VALUES |= dict(link_gbps=200, memory_check=False, spare_memory_gib=1, startup_timeout_s=60, name="mine", dir="/runs")
VALUES |= dict(seed=7, data_path="/data/web", tokenizer="t.model", restore_from="/start", save_every=5, keep_last=2)
VALUES |= dict(keep_every=10, resume_step=5, wandb_project="p", save_lead_s=9, step_timeout_s=9, numa_binding=False)
VALUES |= dict(profile_steps="5-7", profile_ranks="0", tokens="1B", max_steps=9, lr=1e-5, min_lr=1e-6, warmup_steps=3)
VALUES |= dict(lr_schedule="wsd", weight_decay=0.2, validate_every=7, tp=2, pp=4, vp=2, cp=4, ep=2, etp=2)
VALUES |= dict(micro_batch_size=4, recompute="full", recompute_layers=2, offload_layers=2, grad_reduce_in_fp32=False)
VALUES |= dict(sequence_parallel=False, optimizer_instances=2, pipeline_split="Et*25|t*23L", recompute_modules="moe")
COMPANIONS = dict(data_path={"tokenizer": "t.model"}, profile_ranks={"profile_steps": "5"})


@pytest.mark.parametrize("key", [name for name, setting in KEYS.items() if not setting.callback])
def test_every_key_changes_the_recipe(key, tmp_path):
    def without_the_note(recipe):
        if key not in ("gpu", "spare_memory_gib", "numa_binding", "tuned"):  # which only the plan reads
            recipe.trainer.callbacks[0].recipe = {}
        return recipe

    others = COMPANIONS.get(key, {})
    value = VALUES.get(key, True)
    if key == "tuned":
        conducted(value := tmp_path / "tuned.json", with_a_better_way)
    changed = with_overlap(qwen(), **others, **{key: value})
    assert without_the_note(changed) != without_the_note(with_overlap(qwen(), **others))


def test_a_tuned_file_for_another_model_is_said_not_to_apply(tmp_path):
    conducted(tmp_path / "tuned.json", with_a_better_way)
    plan = check(with_overlap(qwen(), tuned=tmp_path / "tuned.json"), gpu="h100")
    assert [finding.level for finding in plan.findings if finding.code.startswith("tuned")] == ["warning"]


def test_the_plan_has_the_keys():
    keys = dict(num_nodes=4, tp=2, cp=1, seq_length=4096, precision="fp8", global_batch_size=64, gpu="h200")
    recipe = with_overlap(llama(), tokens="1B", lr=1e-5, dir="/runs", save_every=50, spare_memory_gib=7, **keys)
    plan = check(recipe)
    assert (plan.gpu, plan.job.gpus, str(plan.layout), plan.layout.sequence_parallel) == ("h200", 32, "TP2 DP16", True)
    assert (plan.job.precision, plan.job.saves, plan.estimate["spare_memory_gib"]) == ("fp8", True, 7)
    assert (plan.schedule.max_steps, plan.schedule.lr, plan.schedule.min_lr) == (3815, 1e-5, pytest.approx(1e-6))
    assert plan.ok and plan.origins["tp"] == "user"


@pytest.mark.parametrize(
    ("make", "keys", "said"),
    [
        (llm.llama3_8b.finetune_recipe, dict(data_path="/d", tokenizer="t"), "is for pre-training"),
        (llm.llama3_8b.finetune_recipe, dict(keep_last=2), "saves adapters"),
        (llama, dict(data_path="/d"), "Add the key tokenizer"),
        (llama, dict(token_dropping=True), "needs experts"),
        (llama, dict(layout="fast"), "must be 'auto'"),
        (llm.mamba2_130m.pretrain_recipe, dict(layout="auto", num_nodes=2), "needs an estimate"),
        (llm.deepseek_v2_lite.pretrain_recipe, dict(rehearse=True), "Add emulate=True"),
        (llama3_8b_perf, dict(tp=2), "Give that to the factory"),
    ],
)
def test_a_key_without_a_place_is_refused_and_the_recipe_stays(make, keys, said):
    untouched = copy.deepcopy(recipe := make())
    with pytest.raises(JobError, match=said):
        with_overlap(recipe, **keys)
    assert recipe == untouched


@pytest.mark.parametrize(
    "make", [llm.nemotronh_8b.pretrain_recipe, llm.llama3_8b.finetune_recipe, llm.gemma2_9b.pretrain_recipe]
)
def test_memory_that_went_unchecked_is_said_to(make):
    assert "preflight" in message(check(make(), gpu="h100"), "memory-unchecked")


def test_a_model_that_these_releases_cannot_run_is_refused():
    assert "rotary_pos_cos_sin" in message(check(llm.gemma3_1b.pretrain_recipe(), gpu="h100"), "broken-model")
    recipe = llm.gpt_oss_20b.finetune_recipe()
    assert "quick_gelu" in message(check(recipe, gpu="h100"), "broken-model")
    with pytest.raises(ValueError, match="bias_activation_fusion"):
        fdl.build(recipe.model.config)
    assert check(with_overlap(recipe), gpu="h100").ok


def test_dense_layers_that_nemo_would_not_build_are_refused():
    recipe = qwen()
    recipe.model.config.moe_layer_freq = 2
    assert codes(check(recipe, gpu="b200"), "error") == {"dense-layers-ignored"}


def rehearsed(name, kind, folder, **keys):
    recipe = getattr(getattr(llm, name), kind)()
    return run_recipe(with_overlap(recipe, layout="auto", rehearse=True, max_steps=6, dir=folder, **keys))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("qwen3_30b_a3b", "pretrain_recipe", {}),
        ("qwen3_30b_a3b", "pretrain_recipe", dict(emulate=True, tp=2)),
        ("deepseek_v2_lite", "pretrain_recipe", dict(emulate=True)),
        ("llama3_8b", "finetune_recipe", dict(emulate=True, num_gpus_per_node=2, pp=1)),
    ],
)
def test_a_stock_recipe_rehearses(name, kind, keys, tmp_path):
    result = in_own_process(rehearsed, name, kind, tmp_path, **keys) if keys else rehearsed(name, kind, tmp_path)
    assert result.losses[-1] < result.losses[0] - 0.05


@pytest.mark.ranks
def test_a_stock_recipe_saves_and_resumes(tmp_path):
    keys = dict(rehearse=True, dir=tmp_path, save_every=2, keep_last=1, num_gpus_per_node=2, lr_schedule="constant")
    first = run_recipe(with_overlap(llama(), max_steps=4, **keys))
    second = run_recipe(with_overlap(llama(), max_steps=6, **keys))
    assert (len(first.losses), len(second.losses)) == (4, 2)
    assert {path.name.partition("-")[0] for path in tmp_path.glob("*/checkpoints/step=*")} == {"step=6"}


def test_mock_data_keeps_its_place_once_the_run_saves():
    stock, saving = llama(), with_overlap(llama(), dir="/runs", save_every=10)
    assert fdl.get_callable(saving.data) is ResumableMockData
    assert saving.data.global_batch_size == stock.data.global_batch_size


def test_a_second_call_undoes_nothing():
    recipe = with_overlap(llama(), name="first", dir="/runs", save_every=10, lr_schedule="constant")
    recipe.log.name, recipe.log.ckpt.every_n_train_steps = "mine", 500
    with_overlap(recipe, tp=2, bucket_size="64M", layout="auto")
    assert (recipe.log.name, recipe.log.ckpt.every_n_train_steps) == ("mine", 500)
    assert recipe.trainer.strategy.tensor_model_parallel_size == 2
    for keys in (dict(lr=1e-4), dict(rehearse=True)):
        with pytest.raises(JobError, match="Give all keys in one call"):
            with_overlap(recipe, **keys)


def test_our_own_recipe_refuses_a_search_that_it_would_not_make():
    with pytest.raises(JobError, match="Drop layout='auto'"):
        with_overlap(llama3_8b_perf(), layout="auto")


def test_in_fine_tuning_a_key_changes_what_it_names_and_no_more():
    stock = llm.llama3_8b.finetune_recipe()
    recipe = with_overlap(copy.deepcopy(stock), lr=2e-5, tokenizer="/tokenizer")
    assert recipe.trainer.limit_val_batches == stock.trainer.limit_val_batches
    assert (stock.tokenizer, recipe.tokenizer) == ("model", "data")


def test_packed_sequences_are_refused_a_larger_micro_batch_as_nemo_does():
    recipe = with_overlap(llm.llama3_8b.finetune_recipe(packed_sequence=True), global_batch_size=16)
    assert "packed-micro-batch" not in codes(check(recipe, gpu="h100"))
    assert "packed-micro-batch" in codes(check(with_overlap(recipe, micro_batch_size=2), gpu="h100"), "error")
    with pytest.raises(ValueError, match="Micro batch size should be 1"):
        fdl.build(recipe.data)


def test_the_way_to_fine_tune_with_cp_names_only_fields_that_the_recipe_has():
    recipe = with_overlap(llm.llama3_8b.finetune_recipe(), cp=2)
    assert message(check(recipe, gpu="h100"), "cp-fine-tuning").endswith("calculate_per_token_loss=True.")
    recipe.model.config.calculate_per_token_loss = True
    assert check(recipe, gpu="h100").ok


def with_vocabulary(recipe):
    recipe.model.config.vocab_size = 128256
    return recipe


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (llm.deepseek_v2.pretrain_recipe, dict(micro_batch_size=4)),
        (llm.qwen3_235b_a22b.pretrain_recipe, dict(seq_length="32k")),
        (llm.llama31_405b.pretrain_recipe, dict(seq_length="64k", num_nodes=64)),
        (llm.mixtral_8x22b.pretrain_recipe, dict(seq_length="32k")),
        (lambda: with_vocabulary(llm.llama3_8b.finetune_recipe(peft_scheme=None)), dict(tp=1, seq_length="32k")),
        (
            lambda: with_vocabulary(llm.llama3_70b.finetune_recipe(peft_scheme=None, packed_sequence=True)),
            dict(tp=2, pp=2, num_nodes=4),
        ),
    ],
)
def test_following_the_advice_for_a_stock_recipe_gives_a_job_that_fits(make, keys):
    plan = check(with_overlap(make(), **keys), gpu="h100")
    said = " ".join(finding.message for finding in plan.findings)
    ways = [dict(each.split("=") for each in way.split()) for way in re.findall(r"would fit: (.*?)\. ", said)]
    ways += [dict(num_nodes=count) for count in re.findall(r"that work: (\d+)", said)]
    ways += [dict(layout="auto")] * ("faster-layout" in codes(plan))
    assert ways
    for way in ways:
        followed = check(with_overlap(make(), **keys | way), gpu="h100")
        assert followed.ok and "out-of-memory" not in codes(followed), (way, followed.findings)


def test_short_samples_may_save_a_fine_tuning_job_but_not_one_whose_weights_are_too_large():
    long = with_overlap(llm.llama3_8b.finetune_recipe(peft_scheme=None), seq_length="128k")
    assert "out-of-memory" in codes(check(long, gpu="h100"), "warning")
    large = with_overlap(llm.llama3_70b.finetune_recipe(peft_scheme=None), tp=2, pp=2, num_nodes=4)
    assert "out-of-memory" in codes(check(large, gpu="h100"), "error")


def test_an_emulated_job_with_its_own_layers_can_be_saved_and_gets_transformer_engines():
    recipe, serializer = (
        with_overlap(llm.deepseek_v2_lite.pretrain_recipe(), rehearse=True, emulate=True),
        ZlibJSONSerializer(),
    )
    assert serializer.deserialize(serializer.serialize(recipe)) == recipe
    assert recipe.model.config.transformer_layer_spec.own.use_transformer_engine


def test_adapters_are_sent_to_the_emulated_gpu():
    with pytest.raises(JobError, match="Add emulate=True"):
        with_overlap(llm.llama3_8b.finetune_recipe(), rehearse=True)
