"""The levers for speed that leave the arithmetic alone. Each must be seen at work, and must change no loss."""

import pytest

from nemo_overlap import check
from nemo_overlap.graph.apply import apply_plan
from nemo_overlap.recipes import gpt3_175b_perf, llama3_70b_perf, mixtral_8x7b_perf
from nemo_overlap.training import expert_overlap
from tests.rehearsal.test_exactness import DRAINS, assert_same_training
from tests.support.training import STEPS, adding, on_node, run_recipe, train

pytestmark = pytest.mark.ranks

PLANS = "forward passes in expert overlap's schedule"
TWO_RANKS = dict(num_gpus_per_node=2)


@pytest.fixture(scope="module")
def llama():
    return train(llama3_70b_perf, num_gpus_per_node=1)


@pytest.fixture(scope="module")
def mixtral():
    return train(mixtral_8x7b_perf, pp=1, **TWO_RANKS)


@pytest.mark.parametrize(("split", "layers"), [("Et|t|tt|L", [[1, 2], [1, 0]]), ("E|tt|t|tL", [[0, 1], [2, 1]])])
def test_uneven_stages(llama, split, layers):
    run = train(llama3_70b_perf, pipeline_split=split, **TWO_RANKS)
    assert [rank["layers"] for rank in run.ranks] == layers
    assert_same_training(run, llama)


def test_uneven_stages_with_tied_embeddings_deferral_and_replicas():
    run = train(gpt3_175b_perf, pipeline_split="Ett|t|t|L")
    assert run.issued[DRAINS] == 2 * STEPS
    assert_same_training(run, train(gpt3_175b_perf, num_gpus_per_node=1))


def test_the_planner_balances_layers_that_pp_does_not_divide():
    def five_layers_and_a_heavy_output(recipe):
        recipe.model.config.num_layers, recipe.model.config.vocab_size = 5, 3072
        if recipe.trainer.devices > 1:
            apply_plan(recipe, check(recipe))

    run = train(llama3_70b_perf, five_layers_and_a_heavy_output, pp=2, pipeline_split="auto", **TWO_RANKS)
    assert [sum(rank["layers"]) for rank in run.ranks] == [4, 1]
    assert_same_training(run, train(llama3_70b_perf, five_layers_and_a_heavy_output, num_gpus_per_node=1))


def test_overlap_in_the_warm_up_and_the_flush(llama):
    on, off = (train(llama3_70b_perf, overlap_p2p_comm_warmup_flush=each, **TWO_RANKS) for each in (True, False))
    assert_same_training(on, llama)
    assert on.issued["blocking pipeline exchanges"] < off.issued["blocking pipeline exchanges"] / 4


def test_optimizer_instances(llama):
    whole, halves = (train(llama3_70b_perf, pp=1, optimizer_instances=count) for count in (1, 2))
    assert_same_training(halves, llama)
    assert halves.ranks[0]["optimized"] == pytest.approx(2 * whole.ranks[0]["optimized"], rel=0.2)


def test_optimizer_instances_in_a_pipeline_with_deferral(llama):
    run = train(llama3_70b_perf, optimizer_instances=2)
    assert run.issued[DRAINS] == 2 * STEPS
    assert_same_training(run, llama)


def test_selective_recompute_runs_the_mlp_twice(llama):
    run = train(llama3_70b_perf, num_gpus_per_node=1, recompute_modules="mlp+core_attn")
    assert_same_training(run, llama)
    assert run.ranks[0]["mlp_passes"] == 2 * llama.ranks[0]["mlp_passes"] > 0


def test_selective_recompute_of_experts_repeats_their_exchange(mixtral):
    run = train(mixtral_8x7b_perf, pp=1, recompute_modules="moe", **TWO_RANKS)
    assert_same_training(run, mixtral)
    assert run.issued["blocking expert all-to-alls"] == 2 * mixtral.issued["blocking expert all-to-alls"]


def test_expert_overlap_is_exact_to_the_bit_and_leaves_validation_alone(mixtral):
    run = train(mixtral_8x7b_perf, pp=1, ep_overlap=True, validate_every=3, **TWO_RANKS)
    assert (run.losses, run.norms) == (mixtral.losses, mixtral.norms)
    assert (run.issued[PLANS], mixtral.issued[PLANS]) == (2 * 4 * STEPS, 0)  # two ranks with four micro-batches


def test_expert_overlap_in_an_uneven_pipeline_with_every_other_overlap(mixtral):
    others = dict(pipeline_split="Et|t|tt|L", overlap_p2p_comm_warmup_flush=True, defer_embedding_wgrad_compute=True)
    run = train(mixtral_8x7b_perf, ep_overlap=True, **others)
    assert run.issued[PLANS] == 4 * 2 * 4 * STEPS  # ranks, chunks and micro-batches
    assert_same_training(run, mixtral)


def test_expert_overlap_with_one_expert_on_each_rank(monkeypatch):
    def two_experts(recipe):
        recipe.model.config.num_moe_experts = 2

    on, off = (train(mixtral_8x7b_perf, two_experts, pp=1, ep_overlap=each, **TWO_RANKS) for each in (True, False))
    assert on.issued[PLANS]
    assert (on.losses, on.norms) == (off.losses, off.norms)

    # If this ever passes, Megatron keeps that input by itself, and `_keep_experts_input` can go.
    monkeypatch.setattr(expert_overlap, "_keep_experts_input", lambda plan: None)
    with pytest.raises(RuntimeError, match="ended with status"):
        train(mixtral_8x7b_perf, two_experts, pp=1, ep_overlap=True, **TWO_RANKS)


def test_an_uneven_run_resumes_as_it_was_and_then_on_even_stages(llama, tmp_path):
    def part(steps, **keys):
        def stop(trainer, *_):
            trainer.should_stop = trainer.global_step == steps

        recipe = llama3_70b_perf(rehearse=True, max_steps=STEPS, dir=str(tmp_path), save_every=2, **TWO_RANKS, **keys)
        with pytest.MonkeyPatch.context() as patch:
            recipe = on_node(recipe, patch)
            adding(on_train_batch_end=stop)(recipe)
            return run_recipe(recipe)

    first = part(2, pipeline_split="Et|t|tt|L", overlap_p2p_comm_warmup_flush=True, recompute_modules="mlp")
    second, third = part(4), part(6, pipeline_split="even")
    for kept in ("layers", "mlp_passes", "issued"):
        assert [rank[kept] for rank in second.ranks] == [rank[kept] for rank in first.ranks]
    assert [rank["layers"] for rank in third.ranks] == [[1, 1], [1, 1]]
    assert first.losses + second.losses + third.losses == pytest.approx(llama.losses, rel=1e-5)
