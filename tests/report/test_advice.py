"""Advice is something that the run can do."""

import json
import re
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

pytestmark = pytest.mark.quick

GROUPS = {"pp": "PIPELINE_MODEL_PARALLEL_GROUP", "tp": "TENSOR_MODEL_PARALLEL_GROUP"}


def advice_for(traces, report, kind, plan=None, **more):
    if plan:
        (traces.folder / "overlap_run.json").write_text(json.dumps({"format": 2, "plan": plan.to_dict(), **more}))
    traces.write("traces/rank0.json", [traces.event("gemm", 0, 10), traces.nccl(10, 20, GROUPS[kind])])
    return report(traces.folder)["said"]["exposed-communication"]


@pytest.mark.parametrize(("vp", "larger"), [(2, ["4"]), (5, ["10"]), (20, [])])
def test_a_larger_vp_is_advised_only_where_the_layers_divide(traces, report, vp, larger):
    advice = advice_for(traces, report, "pp", plan_of(tp=4, pp=4, cp=2, vp=vp))
    assert re.findall(r"\bvp=(\d+)", advice) == larger
    assert "larger vp" not in advice


def test_a_layout_that_would_not_fit_is_not_advised(traces, report):
    assert not plan_of(tp=2, pp=4, cp=2, vp=5, recompute="none").ok
    assert "tp=2" not in advice_for(traces, report, "tp", plan_of(tp=4, pp=4, cp=2, vp=5))
    assert "tp=4" in advice_for(traces, report, "tp", plan_of(tp=8, pp=4, cp=2, vp=5))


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
    plan = resolve_before_launch(*describe(recipe, user_pins(dict(gpu="h100", tp=2, pp=2, vp=2))))
    assert "a larger vp" in advice_for(traces, report, "pp", plan)
    assert "vp=3" in advice_for(traces, report, "pp", plan, hf_config=recipe.hf_config)  # 40 layers and both ends
