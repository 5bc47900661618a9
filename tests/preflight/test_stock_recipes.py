"""NeMo's own recipes, and the edits that users make to them. What preflight changes must not decide the verdict."""

import urllib.error

import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning.pytorch.callbacks.pytorch_profiler import PytorchProfilerCallback

from benchmarks import shapes
from nemo_overlap import check, with_overlap
from nemo_overlap.preflighting.failure import explain_failure
from tests.support.plans import codes, message

pytestmark = pytest.mark.ranks


def small(recipe, layers=2):
    recipe.model.config.num_layers = layers
    return recipe


def llama():
    return small(llm.llama3_8b.pretrain_recipe())


def test_every_chunk_gets_the_tokenizer_that_decides_the_vocabulary(preflight):
    recipe = small(llm.llama3_70b.pretrain_recipe(num_nodes=8), layers=20)
    assert (recipe.model.config.vocab_size, recipe.trainer.strategy.virtual_pipeline_model_parallel_size) == (None, 5)
    assert preflight(recipe, gpu="h100").ok


def test_fine_tuning_is_undecided_until_the_vocabulary_is_named(preflight):
    recipe = small(llm.llama32_1b.finetune_recipe(peft_scheme=None))
    result = preflight(recipe, gpu="h100")
    assert result.verdict == "undecided"
    assert "Set model.config.vocab_size" in message(result, "emulator-limit")
    recipe.model.config.vocab_size = 128256
    assert preflight(recipe, gpu="h100").ok


def test_packed_sequences_are_undecided(preflight):
    recipe = small(llm.llama32_1b.finetune_recipe(peft_scheme=None, packed_sequence=True))
    recipe.model.config.vocab_size = 128256
    assert "packed sequences" in message(preflight(recipe, gpu="h100"), "emulator-limit")


def two_save_intervals(recipe):
    recipe.log.ckpt.every_n_train_steps = 100


def validation_beyond_the_epoch(recipe):
    recipe.trainer.limit_train_batches, recipe.trainer.val_check_interval = 1, 500  # NeMo makes that epoch 128 long


def a_ramp_that_misses_the_batch(recipe):
    recipe.data.global_batch_size, recipe.data.rampup_batch_size = 64, [12, 12, 1000]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (two_save_intervals, "mutually exclusive"),
        (validation_beyond_the_epoch, "`val_check_interval` (500)"),
        (a_ramp_that_misses_the_batch, "increment"),
    ],
)
def test_a_mistake_in_what_preflight_shortens_still_fails(preflight, edit, said):
    edit(recipe := llama())
    assert said in message(preflight(recipe, gpu="h100"), "job-raises")


def test_an_interval_that_preflight_leaves_alone_still_validates(preflight):
    recipe = llama()
    recipe.trainer.limit_train_batches, recipe.trainer.val_check_interval = 10, 500
    [rank] = preflight(recipe, gpu="h100").ranks
    assert rank.validated


def test_a_short_epoch_a_ramp_and_a_profiler_pass_and_write_nothing(preflight, tmp_path):
    recipe = llama()
    recipe.trainer.limit_train_batches = recipe.trainer.val_check_interval = 1
    recipe.data.global_batch_size, recipe.data.rampup_batch_size = 64, [32, 16, 1000]
    recipe.trainer.callbacks.append(run.Config(PytorchProfilerCallback, 0, 1, trace_dir=str(tmp_path)))
    result = preflight(recipe, gpu="h100")
    assert result.ok, result.findings
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("make", [llm.gemma_2b.pretrain_recipe, llm.recipes.llama_embedding_1b.finetune_recipe])
def test_what_the_emulator_lacks_is_not_the_jobs_fault(preflight, make):
    result = preflight(make(), gpu="h100")
    assert (result.verdict, codes(result, "error")) == ("undecided", set())


def test_a_download_that_fails_is_not_the_jobs_fault():
    problem = ValueError("Unable to instantiate the tokenizer")
    problem.__context__ = urllib.error.URLError("no route")
    [finding] = explain_failure(problem, 0)
    assert (finding.code, "no route" in finding.message) == ("emulator-limit", True)


def test_a_model_with_norms_on_queries_and_keys_and_an_unfused_gate_is_estimated(preflight):
    result = preflight(llm.qwen3_600m.pretrain_recipe(), gpu="h100")
    assert result.ok, result.findings
    [rank] = result.ranks
    assert rank.estimated_memory_gib == pytest.approx(rank.peak_memory_gib, rel=0.06)


@pytest.mark.parametrize(
    "name",
    [
        *("shared experts", "dense layers, every second", "latent attention, TP 2, PP 2", "sliding window"),
        *("LoRA, TP 2, PP 2", "recompute of moe", "recompute of mla_up_proj and mlp"),
    ],
)
def test_each_kind_of_layer_is_estimated(preflight, name):
    """`make sweep` traces the other cases."""
    result = preflight(shapes.CASES[name](), gpu="h100")
    assert result.ok, result.findings
    assert max(map(abs, shapes.misses(result))) <= shapes.BOUND


def test_a_searched_layout_of_a_stock_recipe_steps(preflight):
    result = preflight(with_overlap(llm.mistral_nemo_12b.pretrain_recipe(), layout="auto"), gpu="h100")
    assert result.ok, result.findings
    assert result.plan.origins["pp"] == "estimated"


def test_the_published_run_of_qwen3_235b_fits_only_with_its_recompute():
    recipe = shapes.published_qwen()
    assert check(recipe, gpu="h100").ok
    recipe.model.config.recompute_modules = ["core_attn"]
    assert codes(check(recipe, gpu="h100"), "error") == {"out-of-memory"}
