"""A run's length and rates, from its keys."""

import pytest

from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.schedule import Schedule
from tests.support.plans import codes, message, plan_of

pytestmark = pytest.mark.quick

REAL = dict(data_path="/data/web", tokenizer="/models/llama", dir="/runs")


def test_the_defaults():
    assert plan_of(**REAL).schedule == Schedule(None, 10_000, 3e-4, pytest.approx(3e-5), 1000, "cosine", 0.1, 2000)
    benchmark = plan_of().schedule
    assert (benchmark.max_steps, benchmark.warmup_steps, benchmark.validate_every) == (50, 5, 0)


@pytest.mark.parametrize("typed", ["200B", "200b", "0.2T", "200000M", "2e11", 200_000_000_000])
def test_a_token_budget_is_decimal_and_rounds_up_to_a_step(typed):
    plan = plan_of(tokens=typed, global_batch_size=768, **REAL)
    assert (plan.schedule.max_steps, plan.schedule.warmup_steps) == (31_790, 2000)
    assert plan.to_dict()["schedule"]["tokens"] == 200 * 10**9


def test_a_budget_holds_when_the_batch_follows_the_nodes():
    small, large = (plan_of(tokens="1T", num_nodes=nodes, **REAL).schedule.max_steps for nodes in (8, 16))
    assert (small, large) == (953_675, 476_838)


def test_the_minimum_follows_the_rate_and_the_shape():
    assert plan_of(lr=1e-6).schedule.min_lr == pytest.approx(1e-7)
    assert plan_of(lr=1e-5, lr_schedule="constant").schedule.min_lr == 1e-5
    assert plan_of(min_lr=0, weight_decay=0, warmup_steps=0).schedule.min_lr == 0


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (dict(lr=1e-6, min_lr=1e-5), "lr=1e-06 is below min_lr=1e-05"),
        (dict(min_lr=1e-3), "Set min_lr to 0.0003 or less"),
        (dict(warmup_steps=100, max_steps=100), "never reaches its peak"),
        (dict(warmup_steps=100, tokens="10M"), "the run only 10"),
        (dict(tokens="1B", max_steps=5), "takes 954 steps, but max_steps is 5"),
        (dict(lr_schedule="constant", min_lr=0), "never reaches min_lr=0"),
        (dict(tokens="10000T"), "the limit is 2,147,483,648"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(keys, said):
    plan = plan_of(**keys)
    assert codes(plan, "error") == {"bad-schedule"}
    assert said in message(plan, "bad-schedule")


def test_a_validation_beyond_the_end_moves_to_the_end():
    plan = plan_of(validate_every=500, max_steps=100, **REAL)
    assert (plan.ok, plan.schedule.validate_every) == (True, 100)
    assert "validation-beyond-the-run" in codes(plan, "warning")


def test_a_from_scratch_rate_on_trained_weights():
    assert "set lr=3e-05" in message(plan_of(restore_from="/weights", **REAL), "from-scratch-rate")
    assert "from-scratch-rate" not in codes(plan_of(restore_from="/weights", lr=3e-5, **REAL))
    assert "from-scratch-rate" not in codes(plan_of(**REAL))
    assert "from-scratch-rate" in codes(plan_of("llama31_405b", restore_from="/weights", lr=8e-5, **REAL))  # Meta's


def test_a_rate_with_the_wrong_exponent():
    assert codes(plan_of(lr="3e5"), "error") == codes(plan_of(lr=3e-2), "warning") == {"high-rate"}
    assert "high-rate" not in codes(plan_of(lr=1e-3))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (dict(restore_from="hf://meta-llama/Llama-3.1-70B", **REAL), "nemo-overlap import meta-llama"),
        (dict(restore_from="s3://bucket/weights", **REAL), "Copy the checkpoint"),
        (dict(wandb_project="team/project"), "WANDB_ENTITY"),
        (dict(tokens="200G"), "such as 500M, 200B"),
        (dict(lr_schedule="linear"), "cosine, wsd, constant"),
        (dict(keep_last=2), "keep_last=2 needs checkpoints"),
        (dict(resume_step=2), "resume_step=2 needs checkpoints"),
    ],
)
def test_a_key_that_would_fail_on_the_node_or_do_nothing(keys, said):
    with pytest.raises(JobError, match=said):
        plan_of(**keys)
