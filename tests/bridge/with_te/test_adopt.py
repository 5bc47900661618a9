"""`check` and `with_overlap`, on Bridge's own recipe for GPT-3 175B."""

import copy
import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
from megatron import bridge
from megatron.bridge.training.callbacks import Callback

from nemo_overlap.bridge import check, with_overlap
from nemo_overlap.bridge.without_gpu_packages import stand_ins
from nemo_overlap.plan.findings import JobError
from tests.bridge.with_te.test_recipes import assert_bridge_holds

SIZE = dict(num_nodes=64, num_gpus_per_node=8)


@pytest.fixture
def gpt3(monkeypatch):
    # The package itself imports every recipe, and with them libraries for speech and images.
    (package := ModuleType("megatron.bridge.recipes")).__path__ = [str(Path(bridge.__file__).with_name("recipes"))]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    with stand_ins():  # Bridge 0.5's recipes import its loader of images
        return importlib.import_module("megatron.bridge.recipes.gpt.gpt3_175b").gpt3_175b_pretrain_config()


def errors(plan):
    return {each.code: each.message for each in plan.findings if each.level == "error"}


def test_check_finds_the_deferral_defect_and_changes_nothing(gpt3):
    before = copy.deepcopy(gpt3)
    [message] = [text for text in errors(check(gpt3, "h100", **SIZE)).values() if "defer" in text]
    assert "with_overlap(config" in message
    assert gpt3 == before


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_with_overlap_keeps_the_layout_and_what_was_asked_for(gpt3, gpu, finalise):
    [callback] = with_overlap(gpt3, gpu=gpu, **SIZE)
    plan = callback.plan
    assert isinstance(callback, Callback)
    assert (plan.layout.tp, plan.layout.pp, plan.layout.vp, plan.layout.micro_batch_size) == (4, 8, 6, 2)
    assert (plan.overlap.defer_embedding_wgrad_compute, plan.overlap.wgrad_deferral_limit) == (True, 50)
    assert errors(check(gpt3, gpu)) == {}
    assert_bridge_holds(plan, finalise(gpt3, plan))


def test_a_key_beats_the_config_and_the_search(gpt3, finalise):
    [callback] = with_overlap(gpt3, layout="auto", gpu="b200", tp=2, wgrad_deferral_limit=7, **SIZE)
    assert_bridge_holds(callback.plan, finalise(gpt3, callback.plan))
    assert (gpt3.model.tensor_model_parallel_size, gpt3.model.wgrad_deferral_limit) == (2, 7)
    assert callback.plan.origins["tp"] == "user" != callback.plan.origins["pp"]


@pytest.mark.parametrize(
    ("keys", "said"), [(dict(tp=5), "5"), (dict(lr=1e-4), "lr is not honoured"), (dict(layout="best"), "'auto'")]
)
def test_a_refusal_leaves_the_config_as_it_was(gpt3, keys, said):
    before = copy.deepcopy(gpt3)
    with pytest.raises(JobError, match=said):
        with_overlap(gpt3, gpu="h100", **SIZE, **keys)
    assert gpt3 == before


def test_anything_but_a_config_is_refused():
    with pytest.raises(JobError, match="Expected a ConfigContainer"):
        check({"model": None})
