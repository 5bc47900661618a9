"""The warning about a batch that is far from those of published runs."""

import pytest

from benchmarks.sweep import REAL_DATA
from tests.support.plans import codes, message, plan_of

pytestmark = pytest.mark.quick


def keys_of_the_way_out(plan):
    advice = message(plan, "unusual-batch").rpartition("Set ")[2].rstrip(".")
    return dict(pair.split("=") for pair in advice.split(" and "))


@pytest.mark.parametrize(
    ("job", "tokens", "changed"),
    [
        (dict(name="llama3_8b", num_nodes=128), "134M", {"global_batch_size"}),
        (dict(name="llama3_8b", num_nodes=96, tp=2, pp=4, vp=2), "101M", {"global_batch_size"}),
        (dict(name="llama3_8b", num_nodes=2001), "2.1B", {"global_batch_size", "num_nodes"}),
        (dict(name="llama31_70b", num_nodes=128, seq_length=131072), "268M", {"global_batch_size"}),
        (dict(name="mixtral_8x7b", global_batch_size=32768), "134M", {"global_batch_size"}),
        (dict(name="nemotron4_340b"), "262,144", {"global_batch_size"}),
    ],
)
def test_an_unusual_batch_is_warned_of_with_a_way_out_that_works(job, tokens, changed):
    plan = plan_of(**job, **REAL_DATA)
    assert (plan.ok, codes(plan)) == (True, {"unusual-batch"})
    assert f"A step has {tokens} tokens" in message(plan, "unusual-batch")
    way_out = keys_of_the_way_out(plan)
    assert set(way_out) == changed
    assert codes(plan_of(**job | way_out, **REAL_DATA)) == set()


@pytest.mark.parametrize(
    "job",
    [
        dict(name="llama3_8b", num_nodes=128),  # a benchmark
        dict(name="llama3_8b", **REAL_DATA),
        dict(name="llama31_70b", num_nodes=24, **REAL_DATA),
        dict(name="llama31_405b", global_batch_size=2048, **REAL_DATA),  # as it was trained
        dict(name="nemotron4_340b", restore_from="/weights", **REAL_DATA),  # small, but not from scratch
        dict(name="llama3_8b", rehearse=True, **REAL_DATA),
    ],
)
def test_other_batches_are_not(job):
    assert "unusual-batch" not in codes(plan_of(**job))


def test_restored_weights_do_not_excuse_a_huge_batch():
    assert "unusual-batch" in codes(plan_of("llama3_8b", num_nodes=128, restore_from="/weights", **REAL_DATA))


def test_a_sample_that_is_too_long_for_any_batch_points_to_the_sequence():
    plan = plan_of("llama3_8b", seq_length="32M", global_batch_size=1, **REAL_DATA)
    assert message(plan, "unusual-batch").endswith("Change global_batch_size or seq_length.")
