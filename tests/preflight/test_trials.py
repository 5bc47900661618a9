"""The trials of a tuning for GPUs, and the job that takes its result, at the model's full width."""

import json
from dataclasses import replace
from functools import partial

import nemo_run as run
import pytest
from nemo.collections import llm

from nemo_overlap import recipes, with_overlap
from nemo_overlap.graph.check import read_for_gpu
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.tuned_file import TunedFile
from nemo_overlap.plan.records.tuning import Tuning, work_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.preflighting.submit import submit
from nemo_overlap.tuning.conductor import task_of_a_trial
from nemo_overlap.tuning.space import Space
from nemo_overlap.tuning.trial_recipe import trial_recipe
from tests.support.plans import codes
from tests.support.sabotage import WriteSettings
from tests.support.submitting import REAL_DATA

pytestmark = pytest.mark.ranks

TABLE_KNOBS = ("fprop_method", "dgrad_method", "pipeline_sms", "bulk_sms")
ONE_STAGE = dict(tp=4, pp=1, cp=1, fsdp=False, cuda_graphs=False, num_nodes=1, global_batch_size=4)


def llama(**keys):
    recipe = recipes.llama3_70b_perf(**keys)
    recipe.model.config.num_layers = 4
    return recipe


def stock(**keys):
    recipe = llm.llama3_8b.pretrain_recipe(num_nodes=2)
    recipe.model.config.num_layers, recipe.data.global_batch_size = 4, 16
    return with_overlap(recipe, **keys)


def space_of(recipe, gpu):
    job, request, *_ = read_for_gpu(recipe, gpu)
    return Space(job, Hardware(GPUS[gpu]), request)


def assert_runs_as(expected, run_it, recipe, tmp_path):
    live = {"strategy.tensor_model_parallel_size": expected.layout.tp, "ddp.bucket_size": expected.overlap.bucket_size}
    live["config.tp_comm_overlap_cfg"] = expected.overlap.tp_comm_overlap_cfg
    names = [name.split(".") for name in live]
    recipe.trainer.callbacks.append(run.Config(WriteSettings, names, str(tmp_path / "live.json")))
    result = run_it(recipe)
    assert result.ok, result.findings
    assert not codes(result) & {"plan-changed", "tuned-not-used", "environment-too-late"}
    assert json.loads((tmp_path / "live.json").read_text()) == {name: str(value) for name, value in live.items()}


def assert_its_trial_runs(worker, recipe, space, candidate, tmp_path):
    def as_a_trial(graph):
        submitted = submit(graph, expected.gpu, {})
        task = task_of_a_trial(submitted.task, expected, candidate, ".")
        plan = resolve(task.job, Hardware(GPUS[expected.gpu]), task.request)
        return worker.run(replace(submitted, plan=plan, task=task, ranks_per_stage=plan.layout.gpus // plan.layout.pp))

    expected = space.plan_of(candidate)
    assert_runs_as(expected, as_a_trial, trial_recipe(recipe, expected.job), tmp_path)


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [("h100", "bf16"), ("h100", "fp8"), ("h100", "fp8_current"), ("b200", "mxfp8")],
)
def test_the_tables_that_the_search_proposes_pass(worker, gpu, precision, tmp_path):
    """Each change is made on top of those before it, as it is when they all win."""
    recipe = llama(precision=precision, **ONE_STAGE)
    space = space_of(recipe, gpu)
    best, count = space.default, 0
    for knob in (each for each in space.knobs if each.name in TABLE_KNOBS):
        for candidate in space.beside(best, knob):
            assert_its_trial_runs(worker, recipe, space, candidate, tmp_path)
            best, count = best if knob.name == "dgrad_method" else candidate, count + 1
    assert count >= 4


@pytest.mark.parametrize("recipe", [partial(llama, num_nodes=2), partial(stock, layout="auto")], ids=["ours", "stock"])
def test_another_layout_passes_as_a_trial_and_then_from_the_tuned_file(worker, preflight, recipe, tmp_path):
    space = space_of(recipe(**REAL_DATA), "h100")
    best = next(each for each in space.layouts if each.keys["tp"] != space.default.keys["tp"] and not each.keys["fsdp"])
    for knob in (each for each in space.knobs if each.name in ("bucket_size", "connections")):
        best = space.beside(best, knob)[-1]
    assert_its_trial_runs(worker, recipe(**REAL_DATA), space, best, tmp_path)

    job = space.untuned.job
    size = job.num_nodes, job.gpus_per_node, job.global_batch_size
    answer = dict(state="finished", chosen=best.name, step_s=1.0, candidates=[best])
    tuning = Tuning(job.recipe, work_of(job), "h100", *size, {"torch": "the cluster's"}, "2026-12-31", **answer)
    (tmp_path / "tuned.json").write_text(json.dumps(TunedFile([tuning]).to_dict()))
    tuned = recipe(tuned=tmp_path / "tuned.json")
    assert_runs_as(space.plan_of(best), lambda graph: preflight(graph, gpu="h100"), tuned, tmp_path)
