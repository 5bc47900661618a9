"""Advice is something that the run can do."""

import re
import shlex
import shutil

import pytest

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes.huggingface import recipe_for_model
from tests.status.folders import attempt_in
from tests.support.commands import ROOT
from tests.support.hf_models import LLAMA_13B, saved_config
from tests.support.plans import plan_of
from tests.support.records import write_plan

pytestmark = pytest.mark.quick

REAL_DATA = dict(data_path="/data/web", tokenizer="/models/llama3", dir="/runs")
GROUPS = {"pp": "PIPELINE_MODEL_PARALLEL_GROUP", "tp": "TENSOR_MODEL_PARALLEL_GROUP", "dp": "DATA_PARALLEL_GROUP"}
GROUPS |= {"cp": "CONTEXT_PARALLEL_GROUP", "ep": "EXPERT_MODEL_PARALLEL_GROUP"}


def advice_for(traces, report, kind, plan=None, **more):
    if plan:
        write_plan(traces.folder, plan, **more)
    traces.write("traces/rank0.json", [traces.event("gemm", 0, 10), traces.nccl(10, 20, GROUPS[kind])])
    return report(traces.folder)["said"]["exposed-communication"]


def keys_and_gain(advice):
    keys, gain = re.search(r"Try (.*), for which the planner predicts ([\d.]+)% more", advice).groups()
    return dict(word.split("=") for word in shlex.split(keys)), float(gain) / 100


@pytest.mark.parametrize(
    ("kind", "recipe", "given", "moved"),
    [
        ("pp", "llama3_70b", dict(tp=4, pp=4, cp=2, vp=1), "pp"),
        ("pp", "llama3_70b", dict(tp=4, pp=8, cp=1, vp=1), "vp"),
        ("tp", "llama3_70b", dict(tp=8, pp=4, cp=2, vp=5), "tp"),
        ("tp", "llama3_70b", dict(tp_comm_overlap=False), "tp_comm_overlap"),
        ("dp", "llama3_70b", dict(overlap_grad_reduce=False), "overlap_grad_reduce"),
        ("tp", "llama3_70b", dict(tp_comm_overlap=False, **REAL_DATA), "tp_comm_overlap"),
        ("tp", "llama3_70b", dict(tp=8, link_gbps=50), "tp"),
        ("tp", "llama3_70b", dict(tp=8, spare_memory_gib=15, **REAL_DATA), "tp"),
        ("cp", "llama3_8b", dict(cp=8), "cp"),
        ("ep", "mixtral_8x7b", dict(tp=2, pp=1, ep=8), "ep_overlap"),
    ],
)
def test_following_the_advice_gives_the_gain_that_it_names(traces, report, kind, recipe, given, moved):
    before = plan_of(recipe, **given)
    keys, gain = keys_and_gain(advice_for(traces, report, kind, before))
    after = plan_of(recipe, **given | keys)
    assert moved in keys
    assert after.ok and gain > 0
    assert not {"spare-memory", "memory-tight"} & {each.code for each in after.findings}
    assert before.estimate["step_s"] / after.estimate["step_s"] - 1 == pytest.approx(gain, abs=0.001)


def test_the_advice_knows_that_a_run_drops_tokens(traces, report):
    given = dict(token_dropping=True, ep=8, **REAL_DATA)
    before = plan_of("mixtral_8x7b", "b200", **given)
    keys, gain = keys_and_gain(advice_for(traces, report, "ep", before))
    after = plan_of("mixtral_8x7b", "b200", **given | keys)
    assert before.estimate["step_s"] / after.estimate["step_s"] - 1 == pytest.approx(gain, abs=0.001)


def test_a_layout_that_would_not_fit_is_not_advised(traces, report):
    assert not plan_of(tp=2, pp=4, cp=2, vp=5, recompute="none").ok
    assert "tp=2" not in advice_for(traces, report, "tp", plan_of(tp=4, pp=4, cp=2, vp=5))


@pytest.mark.parametrize(("framework", "can_be_tuned"), [("nemo", True), ("bridge", False)])
def test_where_no_key_gains_the_advice_says_so(traces, report, framework, can_be_tuned):
    advice = advice_for(traces, report, "dp", plan_of("llama3_8b", "b200", job={"framework": framework}))
    assert "predicts no gain from any key" in advice
    assert ("nemo-overlap tune" in advice) == can_be_tuned


@pytest.mark.parametrize(("slow", "said"), [({3}, "put n3 in the executor's exclude"), ({2, 3}, "Try pipeline_split=")])
def test_a_slow_node_is_told_from_a_slow_stage(traces, report, slow, said):
    write_plan(traces.folder, plan_of("nemotron3_22b", tp=2, pp=4, vp=2, pipeline_split="even"))
    for rank in range(4):
        events = [traces.event("gemm", 0, 15 if rank in slow else 10)]
        traces.write(f"traces/{rank}.json", events, rank, pipeline=[rank % 2, rank % 2 + 2], node=f"n{rank}")
    assert said in report(traces.folder)["said"]["slow-rank"]


def test_a_run_that_its_checkpoint_binds_is_advised_no_other_layout(traces, report):
    shutil.copy(ROOT / "tests/stored/format_1/overlap_run.json", traces.folder)
    assert "a larger vp" in advice_for(traces, report, "pp")
    (traces.folder / "checkpoints/step=3-last/weights").mkdir(parents=True)
    advice = advice_for(traces, report, "pp")
    assert ("vp" in advice, "loads only into this layout" in advice) == (False, True)


def test_a_failed_run_is_sent_to_status(tmp_path, report):
    attempt_in(tmp_path, notes=[(1, "exception")])
    shutil.copy(ROOT / "tests/stored/format_1/overlap_run.json", tmp_path)
    said = report(tmp_path)["said"]
    assert list(said) == ["run-failed"]
    assert said["run-failed"].endswith(f"nemo-overlap status {tmp_path}")


def test_advice_for_a_hugging_face_model_is_planned_with_its_config(traces, report, tmp_path):
    recipe = recipe_for_model(saved_config(tmp_path, LLAMA_13B))
    plan = resolve_before_launch(*describe(recipe, user_pins(dict(gpu="h100", tp=2, pp=4, vp=1))))
    assert "a larger vp" in advice_for(traces, report, "pp", plan)
    assert keys_and_gain(advice_for(traces, report, "pp", plan, hf_config=recipe.hf_config))[1] > 0.01


def test_traffic_of_no_known_parallelism_still_gets_the_best_keys_for_the_run(traces, report):
    write_plan(traces.folder, plan_of(tp=8, pp=4, cp=2, vp=1))
    traces.write("traces/rank0.json", [traces.event("gemm", 0, 10), traces.nccl(10, 20, "undefined")])
    advice = report(traces.folder)["said"]["exposed-communication"]
    assert "does not say which parallelism" in advice
    assert keys_and_gain(advice)[1] > 0
