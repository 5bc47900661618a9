"""FP8 with current or block scaling, and NVFP4: what their tensors weigh, what they refuse, and whole jobs in them."""

import fiddle as fdl
import pytest
import torch
from nemo.collections.llm.recipes.precision import mixed_precision

from benchmarks.sweep import REAL_DATA
from nemo_overlap import recipes
from nemo_overlap.emulator.device import Board, NativeError
from tests.support import sabotage
from tests.support.emulated import in_own_process
from tests.support.plans import message

pytestmark = pytest.mark.ranks

HOPPER, BLACKWELL = (9, 0), (10, 0)
LAYOUT = dict(
    pp=1, vp=1, cp=1, fsdp=False, micro_batch_size=1, num_nodes=2, global_batch_size=32, memory_check=False, **REAL_DATA
)
FUSED_EXPERTS = dict(moe_grouped_gemm=True, moe_permute_fusion=True, moe_router_fusion=True)


def nvfp4():
    plugin = mixed_precision.bf16_mixed()
    fdl.assign(plugin, fp4="e2m1", fp4_recipe="nvfp4")
    return plugin


def block_weights():
    plugin = mixed_precision.bf16_with_fp8_subchannel_scaling_mixed()
    plugin.fp8_param_gather = True
    return plugin


PLUGINS = {
    "current": mixed_precision.bf16_with_fp8_current_scaling_mixed,
    "block": mixed_precision.bf16_with_fp8_subchannel_scaling_mixed,
    "block weights": block_weights,
    "nvfp4": nvfp4,
}


def job(precision, name, fields, **keys):
    recipe = getattr(recipes, f"{name}_perf")(gpu="b200" if precision == "nvfp4" else "h100", **LAYOUT | keys)
    recipe.trainer.plugins = PLUGINS[precision]()
    recipe.trainer.plugins.grad_reduce_in_fp32 = False
    fdl.assign(recipe.model.config, num_layers=3, **fields)
    return recipe


@pytest.mark.parametrize(
    ("precision", "name", "fields", "keys"),
    [
        ("current", "llama3_8b", {}, dict(tp=2)),
        ("block", "mixtral_8x7b", FUSED_EXPERTS, dict(tp=2, ep=4, etp=1)),
        ("block weights", "llama3_8b", {}, dict(tp=1)),
        ("nvfp4", "gpt3_5b", {}, dict(tp=2, cuda_graphs=False)),
        ("nvfp4", "mixtral_8x7b", FUSED_EXPERTS, dict(tp=1, ep=4, token_dropping=True, cuda_graphs=True)),
    ],
    ids=["current, userbuffers", "block, experts", "block weights", "NVFP4, biases", "NVFP4, experts in graphs"],
)
def test_a_job_trains_validates_and_saves(preflight, precision, name, fields, keys):
    recipe = job(precision, name, fields, **keys)
    recipe.trainer.num_sanity_val_steps = 0
    result = preflight(recipe)
    assert result.ok, result.findings
    [rank] = result.ranks
    assert (rank.weights_updated, rank.validated, rank.saved) == (True, True, True)
    assert result.plan.overlap.tp_comm_overlap == (precision == "current")


def test_nvfp4_trains_after_validation_only_if_its_cached_weights_are_dropped(preflight):
    """If the second run ever passes, Transformer Engine renews that cache, as it does for MXFP8."""
    recipe = job("nvfp4", "gpt3_5b", dict(disable_parameter_transpose_cache=False), tp=1, cuda_graphs=False)
    recipe.trainer.num_sanity_val_steps = 1
    assert preflight(recipe).ok
    assert "missing column-scaled" in message(preflight(recipe, (sabotage.KeepQuantisedWeights,)), "job-raises")


def linear_layer(capability, recipe_name, tokens):
    """Returns the bytes that a layer keeps for each weight and for each element of its input, after a backward pass."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    from nemo_overlap.emulator import gpu

    gpu.install(Board("test", capability, 2**36, 1), computes=False)
    width = 4096
    layer = te.Linear(width, width, bias=False, params_dtype=torch.bfloat16)

    def forward(rows):
        before = torch.cuda.memory_allocated()
        with te.fp8_autocast(fp8_recipe=getattr(recipe, recipe_name)()):
            x = torch.ones(rows, width, dtype=torch.bfloat16, device="cuda", requires_grad=True) * 2
            total = layer(x, is_first_microbatch=True).sum()
        del x
        return total, torch.cuda.memory_allocated() - before

    forward(tokens)[0].backward()  # this caches the weight, and allocates cuBLAS's workspace
    total, kept = forward(tokens)
    before = torch.cuda.memory_allocated()
    del total
    layer._fp8_workspaces.clear()
    saved = kept - 2 * tokens * width  # the graph also holds the leaf from which the input came
    return (before - torch.cuda.memory_allocated() - kept) / width**2, saved / (tokens * width)


@pytest.mark.parametrize(
    ("capability", "recipe_name", "per_weight", "per_input"),
    [
        (HOPPER, "Float8CurrentScaling", 2, 1),
        (BLACKWELL, "Float8CurrentScaling", 1, 1),
        (BLACKWELL, "Float8BlockScaling", 2 * (1 + 4 / 128**2), 1 + 4 / 128),
        (BLACKWELL, "NVFP4BlockScaling", 2 * (1 / 2 + 1 / 16), 1 / 2 + 1 / 16),
    ],
)
def test_a_layer_keeps_the_copies_and_scales_of_its_format(capability, recipe_name, per_weight, per_input):
    kept = in_own_process(linear_layer, capability, recipe_name, 2048)
    assert kept == pytest.approx((per_weight, per_input), abs=2e-4)


@pytest.mark.parametrize(
    ("capability", "recipe_name", "tokens", "rule"),
    [
        (HOPPER, "Float8CurrentScaling", 2056, "multiple of 16 bytes"),
        (HOPPER, "Float8BlockScaling", 2056, "multiple of 16 bytes"),
        (BLACKWELL, "NVFP4BlockScaling", 2056, "blocks of 16 do not tile"),
        (BLACKWELL, "NVFP4BlockScaling", 2064, "multiple of 16 bytes"),
    ],
)
def test_tokens_that_only_the_native_code_refuses(capability, recipe_name, tokens, rule):
    with pytest.raises(NativeError, match=rule):
        in_own_process(linear_layer, capability, recipe_name, tokens)
