"""Overlap changes when communication happens, and must change nothing else. Real NeMo and Megatron, on CPU ranks."""

import fiddle as fdl
import pytest

from nemo_overlap import recipes
from nemo_overlap.mcore import gradient_sync
from nemo_overlap.recipes import gpt3_175b_perf, llama3_70b_perf, mixtral_8x7b_perf
from tests.support.training import NO_OVERLAP, STEPS, adding, train

pytestmark = pytest.mark.ranks

DRAINS = "drains of deferred embedding gradients"


def assert_same_training(one, other):
    # Buckets change the order in which fp32 squares are summed for the norm, and nothing more.
    assert len(one.losses) == STEPS
    assert one.losses == pytest.approx(other.losses, rel=1e-5)
    assert one.norms == pytest.approx(other.norms, rel=1e-4)


def asynchronous(run):
    return {kind.removeprefix("asynchronous ") for kind in run.issued if kind.startswith("asynchronous")}


@pytest.fixture(scope="module")
def one_rank():
    return train(llama3_70b_perf, num_gpus_per_node=1)


@pytest.fixture(scope="module")
def plain_pipeline():
    return train(llama3_70b_perf, **NO_OVERLAP)


@pytest.fixture(scope="module")
def everything():
    return train(llama3_70b_perf)


def test_data_parallel(one_rank):
    on = train(llama3_70b_perf, num_gpus_per_node=2, pp=1)
    off = train(llama3_70b_perf, num_gpus_per_node=2, pp=1, **NO_OVERLAP)
    assert_same_training(on, off)
    assert_same_training(on, one_rank)
    assert asynchronous(on) == {"gradient reduce-scatters", "parameter all-gathers"}
    assert asynchronous(off) == set()
    assert on.ranks[0]["buckets"][0] > 1 == off.ranks[0]["buckets"][0]


def test_tensor_parallel_with_sequence_parallelism():
    on = train(llama3_70b_perf, tp=2, pp=1)
    off = train(llama3_70b_perf, tp=2, pp=1, **NO_OVERLAP)
    assert_same_training(on, off)
    assert asynchronous(on) - asynchronous(off) == {"gradient reduce-scatters", "parameter all-gathers"}
    assert {"tensor-parallel all-gathers", "tensor-parallel reduce-scatters"} <= asynchronous(on)

    # Megatron's sequence-parallel collectives are always asynchronous, so the baseline for those is TP without them.
    unsplit = train(llama3_70b_perf, tp=2, pp=1, sequence_parallel=False, **NO_OVERLAP)
    assert_same_training(on, unsplit)
    assert asynchronous(unsplit) == set()


def test_interleaved_pipeline(one_rank):
    on = train(llama3_70b_perf, num_gpus_per_node=2, defer_embedding_wgrad_compute=False)
    off = train(llama3_70b_perf, num_gpus_per_node=2, **NO_OVERLAP)
    assert_same_training(on, off)
    assert_same_training(on, one_rank)
    assert asynchronous(on) == {"pipeline exchanges"}
    assert asynchronous(off) == set()
    assert on.ranks[0]["chunks_overlap_p2p"] == [True, True]  # the second chunk is built from __io__


def test_every_overlap_at_once(everything, plain_pipeline, one_rank):
    assert_same_training(everything, plain_pipeline)
    assert_same_training(everything, one_rank)
    assert asynchronous(everything) == {"gradient reduce-scatters", "parameter all-gathers", "pipeline exchanges"}
    assert everything.issued[DRAINS] == 2 * STEPS  # the two ranks of the last stage
    assert asynchronous(plain_pipeline) == set()
    assert DRAINS not in plain_pipeline.issued


@pytest.mark.parametrize("limit", [0, 2])
def test_deferral_without_interleaving(plain_pipeline, limit):
    deferred = train(llama3_70b_perf, vp=1, wgrad_deferral_limit=limit)
    assert_same_training(deferred, plain_pipeline)
    assert deferred.issued[DRAINS] == 2 * STEPS


def test_deferral_with_tied_embeddings():
    deferred = train(gpt3_175b_perf)
    assert_same_training(deferred, train(gpt3_175b_perf, **NO_OVERLAP))
    assert deferred.issued[DRAINS] == 2 * STEPS


def test_deferral_with_sequence_parallelism():
    deferred = train(llama3_70b_perf, tp=2)
    assert_same_training(deferred, train(llama3_70b_perf, tp=2, **NO_OVERLAP))
    assert deferred.issued[DRAINS] == 2 * STEPS


def test_validation_in_between_changes_nothing(everything):
    def validate(recipe):
        fdl.assign(recipe.trainer, val_check_interval=2, limit_val_batches=1)
        adding(on_train_end=lambda trainer, _: trainer.callback_metrics["val_loss"])(recipe)

    assert_same_training(train(llama3_70b_perf, validate, step_timeout_s=60), everything)


def test_without_our_correction_deferral_trains_wrongly(plain_pipeline, monkeypatch):
    """If this ever fails, Megatron has mended the order, and `hold_deferred_bucket` can go."""
    monkeypatch.setattr(gradient_sync, "hold_deferred_bucket", lambda chunk: None)
    assert train(llama3_70b_perf).norms != pytest.approx(plain_pipeline.norms, rel=1e-2)


def test_experts_are_really_spread_over_ranks():
    on, off = train(mixtral_8x7b_perf), train(mixtral_8x7b_perf, vp=2, overlap_grad_reduce=False)
    assert_same_training(on, off)
    assert on.issued["blocking expert all-to-alls"] > 0
    assert on.losses[-1] < on.losses[0] - 0.5


@pytest.mark.parametrize(("name", "keys"), [("nemotron4_15b_perf", {}), ("llama31_405b_perf", {"precision": "bf16"})])
def test_the_other_families_learn(name, keys):
    losses = train(getattr(recipes, name), **keys).losses
    assert losses[-1] < losses[0] - 0.5


def test_what_is_only_for_this_run_stays_out_of_checkpoints(everything):
    for rank in everything.ranks:
        assert "num_layers" in rank["saved_model_arguments"]
        assert not {"defer_embedding_wgrad_compute", "tp_comm_overlap"} & set(rank["saved_model_arguments"])
        assert "Recorder" in rank["saved_callbacks"]
        assert "CommOverlapCallback" not in rank["saved_callbacks"]


def test_the_caller_is_not_patched(everything):
    import torch

    assert torch.zeros(1).type() == "torch.FloatTensor"
    assert torch.cuda.Stream.__module__.startswith("torch")


def test_a_forked_rank_keeps_to_one_thread(one_rank):
    """With more, it hangs if the caller has ever used torch's thread pool."""
    assert one_rank.ranks[0]["threads"] == 1


def test_a_script_that_forgets_the_plugin_is_told(output):
    train(llama3_70b_perf, num_gpus_per_node=1, max_steps=1)
    assert "plugins=[PerfEnvPlugin()]" in output()


def test_a_failing_rank_ends_the_others():
    break_one_rank = adding(on_train_start=lambda trainer, _: 1 / (trainer.global_rank - 1))
    with pytest.raises(RuntimeError, match="of the rehearsal ended with status 1"):
        train(llama3_70b_perf, break_one_rank, num_gpus_per_node=2)
