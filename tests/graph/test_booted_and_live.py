"""A full-size recipe from submission to the trainer, whose plan must be the node's or say why not."""

import os
from dataclasses import replace

import pytest

from nemo_overlap import CommOverlapCallback
from nemo_overlap.node import boot
from nemo_overlap.node.handoff import NODE_VARIABLE, Node
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.resume import FROM_THE_RECORD
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.training.plan_changes import differences
from tests.support import te
from tests.support.driver import ANSWERS
from tests.support.live import be_on, connected, landing_on
from tests.support.plans import codes, job_and_request, message, plan_of
from tests.support.records import leave_run


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("nemo_overlap.training.ranks.agree_before_groups", lambda vote, timeout_s: None)
    monkeypatch.setattr("nemo_overlap.training.context.ContextParallelism.prepare", lambda *_: None)
    te.install("newest", monkeypatch)


def booted_and_live(recipe, monkeypatch, apex=True):
    be_on("h100", monkeypatch, apex)
    node = replace(Node.of_this_process(), in_time=True)
    booted = node.booted_plan()
    os.environ |= booted.env | {NODE_VARIABLE: node.encode()}
    recipe.model.config.gradient_accumulation_fusion = apex  # NeMo's default says whether it has found Apex
    trainer, model = connected(recipe)
    model.optim.config.use_precision_aware_optimizer = recipe.optim.config.use_precision_aware_optimizer
    [callback] = [each for each in trainer.callbacks if isinstance(each, CommOverlapCallback)]
    callback.setup(trainer, model, "fit")
    return booted, callback.plan


def set_by_user(plan):
    return {name for name, origin in plan.origins.items() if origin == "user"}


def test_the_trainer_has_the_nodes_plan_with_the_same_origins(monkeypatch):
    recipe = llama3_70b_perf(pp=4, bucket_size="64M")
    recipe.trainer.log_every_n_steps = 7
    booted, live = booted_and_live(landing_on("h100", recipe, monkeypatch), monkeypatch)
    assert set_by_user(live) == {"pp", "bucket_size", "log_every_n_steps"}
    assert (live.layout, live.overlap, live.env) == (booted.layout, booted.overlap, booted.env)
    assert {name: live.whys[name] for name in booted.whys} == booted.whys
    assert live.job.variants == booted.job.variants
    assert codes(live) == codes(booted)


def test_a_library_that_is_missing_in_the_trainer_is_reported(monkeypatch):
    booted, live = booted_and_live(landing_on("h100", llama3_70b_perf(), monkeypatch), monkeypatch, apex=False)
    assert (booted.overlap.wgrad_deferral_limit, live.overlap.defer_embedding_wgrad_compute) == (22, False)
    assert "planned defer_embedding_wgrad_compute=True, and the trainer runs with False" in message(
        live, "plan-changed"
    )


def test_an_edit_after_the_node_has_planned_is_reported(monkeypatch):
    landed = landing_on("h100", llama3_70b_perf(), monkeypatch)
    landed.trainer.strategy.virtual_pipeline_model_parallel_size = 10
    _, live = booted_and_live(landed, monkeypatch)
    assert "planned vp=5, and the trainer runs with 10" in message(live, "plan-changed")
    assert set_by_user(live) == {"vp"}


def test_under_exec_the_factorys_further_keys_leave_our_choices_ours(monkeypatch):
    keys, (major, minor, memory, name) = dict(num_nodes=8), ANSWERS["h100"]
    probed = Probe(name, (major, minor), memory, 8)
    os.environ[NODE_VARIABLE] = boot.inspect_node(Task(*job_and_request(**keys), keys), probed=probed).encode()
    booted, live = booted_and_live(llama3_70b_perf(tp=8), monkeypatch)
    assert live.layout.pp != booted.layout.pp or live.layout.cp != booted.layout.cp
    assert set_by_user(live) == {"tp"}
    assert "plan-changed" not in codes(live)


@pytest.mark.parametrize(
    ("keys", "ddp", "set_here"), [({}, "megatron", set()), ({"etp": 1}, None, {"etp"})], ids=["ddp", "etp"]
)
def test_an_unusual_request_reaches_the_trainer(monkeypatch, keys, ddp, set_here):
    recipe = llama3_70b_perf(**keys)
    if ddp:
        recipe.trainer.strategy.ddp = ddp
    booted, live = booted_and_live(landing_on("h100", recipe, monkeypatch), monkeypatch)
    assert (live.layout, set_by_user(live)) == (booted.layout, set_here)
    assert "plan-changed" not in codes(live)


def test_a_value_that_a_checkpoint_needs_is_no_warning():
    kept = Pins().pin(OverlapSettings.bucket_size, 2**20, FROM_THE_RECORD)
    [change] = differences(plan_of(), plan_of(request={"pins": kept}))
    assert (change.level, change.code) == ("note", "plan-changed")


def test_exec_and_submission_give_a_resumed_run_the_same_recipe(monkeypatch, tmp_path):
    mathematics = dict(global_batch_size=256, seed=7, lr=1e-5, data_path="/data/web", tokenizer="/models/llama")
    leave_run(tmp_path / "llama3_70b_perf", plan_of(tp=8, **mathematics), **mathematics)
    keys = dict(dir=str(tmp_path), save_every=10, num_nodes=8)
    submitted = landing_on("b200", llama3_70b_perf(**keys), monkeypatch)

    os.environ[NODE_VARIABLE] = boot.inspect_node(Task(*job_and_request(**keys), keys)).encode()
    under_exec = llama3_70b_perf()
    assert (under_exec.trainer.strategy.tensor_model_parallel_size, under_exec.optim.config.lr) == (8, 1e-5)
    assert (under_exec.data.global_batch_size, under_exec.data.paths) == (256, ["/data/web"])
    assert under_exec.model.config.cross_entropy_fusion_impl == "native"
    assert under_exec.trainer.strategy.ddp.check_for_nan_in_grad
    for piece in ("model", "data", "optim"):
        assert getattr(under_exec, piece) == getattr(submitted, piece)
    assert under_exec.trainer.strategy == submitted.trainer.strategy
