"""The schedule in a recipe's graph, however it was set."""

import os

import fiddle as fdl
import nemo_run as run
import pytest
import torch
from nemo.collections import llm
from nemo.lightning.pytorch.optim import WarmupPolicyScheduler
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import JobError, PerfEnvPlugin, check
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE
from nemo_overlap.plan.keys import KEYS
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.recipes import llama3_70b_perf, mixtral_8x7b_perf
from tests.support.live import landing_on
from tests.support.plans import codes, message, plan_of
from tests.support.records import leave_run

REAL = dict(data_path="/data/web", tokenizer="/models/llama", dir="/runs")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def rates_of(recipe):
    """The rate of each step, from NeMo's own scheduler."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=recipe.optim.config.lr)
    module = fdl.build(recipe.optim.lr_scheduler)
    module.max_steps = recipe.trainer.max_steps  # as NeMo's strategy does
    scheduler = module.scheduler(None, optimizer)["lr_scheduler"]["scheduler"]
    rates = []
    for _ in range(recipe.trainer.max_steps + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_the_three_shapes():
    keys = dict(max_steps=40, warmup_steps=3, lr=1.0)
    cosine, wsd = (rates_of(llama3_70b_perf(lr_schedule=shape, min_lr=0.2, **keys)) for shape in ("cosine", "wsd"))
    warmup = [0.25, 0.5, 0.75]
    assert rates_of(llama3_70b_perf(lr_schedule="constant", **keys)) == pytest.approx(warmup + [1] * 38)
    assert wsd == pytest.approx(warmup + [1] * 34 + [0.8, 0.6, 0.4, 0.2])
    assert [*cosine[:4], cosine[21] + cosine[22], cosine[40]] == pytest.approx([*warmup, 1, 1.2, 0.2])


@pytest.mark.parametrize("shape", ["cosine", "wsd", "constant"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (2, 1), (20, 19)])
def test_the_shortest_schedules_that_are_accepted_run(shape, steps, warmup):
    recipe = llama3_70b_perf(lr_schedule=shape, max_steps=steps, warmup_steps=warmup)
    assert check(recipe, "h100").ok
    assert max(rates_of(recipe)) == pytest.approx(3e-4)


def test_the_keys_reach_the_node(monkeypatch):
    keys = dict(tokens="200B", lr=2e-5, min_lr=0, warmup_steps=7, weight_decay=0.01, validate_every=500)
    recipe = landing_on("h100", llama3_70b_perf(lr_schedule="wsd", **keys, **REAL), monkeypatch)
    trainer, optim = recipe.trainer, recipe.optim
    assert (trainer.max_steps, trainer.val_check_interval, trainer.limit_val_batches) == (190_735, 500, 32)
    assert (optim.config.lr, optim.config.weight_decay) == (2e-5, 0.01)
    assert fdl.ordered_arguments(optim.lr_scheduler) == dict(warmup_steps=7, min_lr=0)
    assert llama3_70b_perf(validate_every=0, **REAL).trainer.limit_val_batches == 0


def test_an_overridden_rate_below_the_minimum_is_refused():
    ours, stock = llama3_70b_perf(), llm.recipes.llama3_8b.pretrain_recipe()
    ours.optim.config.lr = stock.optim.config.lr = 1e-6
    assert "Set min_lr to 1e-06" in message(check(ours, "h100"), "bad-schedule")
    assert "Set optim.lr_scheduler.min_lr to 1e-06" in message(check(stock, "h100"), "bad-schedule")
    with pytest.raises(JobError, match="below min_lr"):
        PerfEnvPlugin().setup(ours, run.LocalExecutor())
    ours.optim.lr_scheduler.min_lr = 1e-7
    assert check(ours, "h100").ok


def test_the_warm_up_and_the_validation_follow_an_overridden_length(monkeypatch):
    recipe = llama3_70b_perf(max_steps=50_000, **REAL)
    recipe.trainer.max_steps = 1000
    landed = landing_on("h100", recipe, monkeypatch)
    assert (landed.optim.lr_scheduler.warmup_steps, landed.trainer.val_check_interval) == (100, 1000)

    pinned = llama3_70b_perf(max_steps=50_000, warmup_steps=2000, **REAL)
    pinned.trainer.max_steps = 1000
    assert codes(check(pinned, "h100"), "error") == {"bad-schedule"}


def test_a_shortened_stock_benchmark_is_not_refused():
    stock = llm.recipes.llama3_8b.pretrain_recipe()
    stock.trainer.max_steps = 50
    assert "bad-schedule" in codes(check(stock, "h100"), "note")


def test_the_users_own_scheduler_and_limits_are_left_alone(monkeypatch):
    recipe = llama3_70b_perf(**REAL)
    recipe.optim.lr_scheduler = run.Config(WarmupPolicyScheduler, warmup_ratio=0.01)
    recipe.trainer.val_check_interval, recipe.trainer.limit_val_batches = 0.5, 7
    landed = landing_on("h100", recipe, monkeypatch)
    assert landed.optim.lr_scheduler == run.Config(WarmupPolicyScheduler, warmup_ratio=0.01)
    assert (landed.trainer.val_check_interval, landed.trainer.limit_val_batches) == (0.5, 7)


def test_a_change_after_the_plugin_is_not_undone(monkeypatch):
    recipe, executor = llama3_70b_perf(rehearse=True), run.LocalExecutor()
    PerfEnvPlugin().setup(recipe, executor)
    recipe.trainer.max_steps, recipe.optim.config.lr = 7, 0.5
    os.environ |= {JOB_VARIABLE: executor.env_vars[JOB_VARIABLE], NODE_VARIABLE: ""}
    landed = ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(recipe))
    assert (landed.trainer.max_steps, landed.optim.config.lr) == (7, 0.5)


def test_an_overridden_starting_point_is_checked_too():
    recipe = llama3_70b_perf(restore_from="/weights", lr=1e-5, **REAL)
    recipe.resume.restore_config.path = "hf://meta-llama/Llama-3.1-70B"
    assert codes(check(recipe, "h100"), "error") == {"bad-starting-point"}


def test_a_resumed_run_keeps_its_shape_beside_an_override(monkeypatch, tmp_path):
    keys = REAL | dict(dir=str(tmp_path))
    leave_run(tmp_path / "llama3_70b_perf", plan_of(lr_schedule="wsd", lr=1e-5, **keys), **keys)
    recipe = llama3_70b_perf(global_batch_size=64, **keys)
    recipe.optim.lr_scheduler.warmup_steps = 3
    landed = landing_on("h100", recipe, monkeypatch)
    assert rates_of(landed)[3:9001] == [1e-5] * 8998
    assert landed.data.num_train_samples == 10 * 128 + 9990 * 64  # or the data would end before the run


# The keys that neither the plan shows nor the record keeps. tests/node/test_resume.py changes all the others.
OF_THE_GRAPH = dict(
    name="other",
    dir="/elsewhere",
    save_every=7,
    keep_last=1,
    keep_every=100,
    resume_step=10,
    wandb_project="overlap",
    save_lead_s=5,
    step_timeout_s=60,
    sharp=True,
    profile_steps="12",
    profile_ranks="1",
    strict=True,
)


def test_the_table_of_keys_is_whole():
    elsewhere = {"restore_from", "numa_binding", "tuned"}  # a warning, the boot stage's own, and the plan's
    others = {each.name for each in settings_of(RunOptions) if each.kept != "mathematics"}
    assert others == {*OF_THE_GRAPH, *elsewhere} < set(KEYS)


@pytest.mark.parametrize("key", OF_THE_GRAPH)
def test_a_key_of_the_graph_is_in_force_on_resume(key, monkeypatch, tmp_path):
    keys = REAL | dict(dir=str(tmp_path), profile_steps="3")
    leave_run(tmp_path / "mixtral_8x7b_perf", plan_of("mixtral_8x7b", **keys), **keys)

    def on_the_node(**changes):
        network = "sharp" if changes.get("sharp") else None
        recipe = landing_on("h100", mixtral_8x7b_perf(**keys | changes), monkeypatch, network=network)
        recipe.trainer.callbacks[0].recipe = None  # the note of the keys would differ even if nothing else did
        return recipe

    assert on_the_node() == on_the_node() != on_the_node(**{key: OF_THE_GRAPH[key]})
