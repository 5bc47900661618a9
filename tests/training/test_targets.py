"""The table of settings against NeMo's and Megatron's own classes."""

import inspect
from dataclasses import make_dataclass, replace

import pytest
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from nemo.collections.llm.gpt.model.base import default_layer_spec, local_layer_spec

from nemo_overlap import CommOverlapCallback, JobError, check
from nemo_overlap.graph.apply import apply_plan
from nemo_overlap.graph.pieces import require_configs
from nemo_overlap.mcore.access import has
from nemo_overlap.mcore.fields import write_to_live_configs
from nemo_overlap.plan.keys import CALLBACK_KEYS, SETTINGS
from nemo_overlap.recipes import llama3_8b_perf, llama3_70b_perf
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.layer_spec import has_local_layers
from tests.support.live import SmallGPT
from tests.support.plans import codes, plan_of


def test_every_target_exists_upstream():
    configs = require_configs(llama3_70b_perf())
    targets = [target for setting in SETTINGS for target in setting.targets]
    assert len(targets) > 40
    assert [target for target in targets if not has(configs.piece(target), target.field)] == []


def test_the_callbacks_signature_is_the_tables():
    parameters = dict(inspect.signature(CommOverlapCallback).parameters)
    del parameters["recipe"]
    assert set(parameters) == set(CALLBACK_KEYS)
    stated = {name: each.default for name, each in parameters.items() if each.default is not None}
    assert stated == {name: CALLBACK_KEYS[name].default for name in stated}


def test_only_a_default_may_lack_its_target():
    older_ddp = make_dataclass("OlderDdp", ["overlap_grad_reduce", "overlap_param_gather", "bucket_size"])
    configs = NemoConfigs(config=None, optimizer=None, ddp=older_ddp(False, False, None))
    recipe_settings = dict(average_in_collective=None, check_for_nan_in_grad=None)

    write_to_live_configs(plan_of(align_param_gather=False, config=recipe_settings), configs)
    assert configs.ddp.overlap_grad_reduce
    with pytest.raises(JobError, match="align_param_gather=True, but OlderDdp has no field align_param_gather"):
        write_to_live_configs(plan_of(config=recipe_settings), configs)


def local_by_name_only(config):
    return ModuleSpec(module=object)


def my_layers(config):
    return get_gpt_layer_local_spec()


@pytest.mark.parametrize(
    ("spec", "local"),
    [(local_layer_spec, True), (my_layers, True), (default_layer_spec, False), (local_by_name_only, False)],
)
def test_megatrons_own_layers_are_known_by_what_they_are(spec, local):
    config = SmallGPT(num_layers=2, hidden_size=64, num_attention_heads=2, transformer_layer_spec=spec)
    assert has_local_layers(config) == local


def test_with_pytorchs_ddp_a_request_for_overlap_is_not_dropped():
    recipe = llama3_8b_perf(gpu="h100", overlap_grad_reduce=True)
    recipe.trainer.strategy.ddp = "pytorch"
    plan = check(recipe)
    assert not plan.overlap.overlap_grad_reduce
    assert "dp-overlap-needs-megatron-ddp" in codes(plan, "warning")
    apply_plan(recipe, plan)
    with pytest.raises(JobError, match="buffer_registration=True, but the recipe has no ddp config"):
        apply_plan(recipe, replace(plan, layout=replace(plan.layout, buffer_registration=True)))
