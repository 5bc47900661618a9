"""The fused router and permutations compute what Megatron's own functions do."""

import functools
from pathlib import Path

import fiddle as fdl
import pytest
import torch

from nemo_overlap.emulator.device import Board
from nemo_overlap.recipes import mixtral_8x7b_perf
from tests.support.emulated import in_own_process
from tests.support.training import train

pytestmark = pytest.mark.ranks

TOKENS, EXPERTS, WIDTH = 48, 12, 16
KERNELS = {
    *(f"fused_{name}_{way}" for way in ("fwd", "bwd") for name in ("topk_with_score_function", "moe_aux_loss")),
    *("fused_score_for_moe_aux_loss_fwd", "fused_score_for_moe_aux_loss_bwd"),
    *("_permute_kernel", "_unpermute_kernel", "_sort_chunks_by_map_kernel"),
}
ROUTERS = {
    "softmax last": dict(topk=2),
    "softmax first": dict(topk=3, use_pre_softmax=True, scaling_factor=2.5),
    "softmax in groups": dict(topk=4, num_groups=4, group_topk=2),
    "sigmoid, one expert": dict(topk=1, score_function="sigmoid"),
    "sigmoid in groups, biased": dict(
        topk=4, score_function="sigmoid", num_groups=4, group_topk=2, scaling_factor=2.5, expert_bias=True
    ),
}


def routed(utils, draw, fused, topk, score_function="softmax", expert_bias=False, **options):
    logits = draw(TOKENS, EXPERTS)
    bias = draw(EXPERTS).detach() / 4 if expert_bias else None
    probs, chosen = utils.topk_routing_with_score_function(
        logits, topk, score_function=score_function, expert_bias=bias, fused=fused, **options
    )
    counted, scores = utils.compute_routing_scores_for_aux_loss(logits, topk, score_function, fused=fused)
    loss = utils.switch_load_balancing_loss_func(scores, counted.sum(0), TOKENS, topk, EXPERTS, 30.0, fused=fused)
    return (logits,), (probs, scores, loss), (chosen, counted)


def permuted(utils, draw, fused):
    tokens, probs, weights = draw(TOKENS, WIDTH), draw(TOKENS, EXPERTS), draw(TOKENS, EXPERTS)
    chosen = draw(TOKENS, EXPERTS).detach() > 1  # some tokens go to no expert, and some to several
    rows, row_probs, row_map = utils.permute(tokens, chosen, probs, int(chosen.sum()), fused=fused)
    order = torch.arange(EXPERTS, device="cuda").view(3, -1).T.flatten()
    chunks = utils.sort_chunks_by_idxs(rows, chosen.sum(0), order, row_probs, fused=fused)
    merged = [utils.unpermute(rows, row_map, tokens.shape, each, chosen, fused=fused) for each in (None, weights)]
    return (tokens, probs, weights), (rows, row_probs, *chunks, *merged), ()


def with_gradients(function, fused):
    from megatron.core.transformer.moe import moe_utils

    def draw(*shape):
        return torch.randn(shape, device="cuda", requires_grad=True)

    torch.manual_seed(0)
    inputs, outputs, maps = function(moe_utils, draw, fused)
    gradients = torch.autograd.grad(outputs, inputs, [draw(*output.shape).detach() for output in outputs])
    return [tensor.detach().flatten().tolist() for tensor in (*outputs, *maps, *gradients)]


def fused_and_not():
    from nemo_overlap.emulator import gpu

    gpu.install(Board("test", (9, 0), 2**36, 1), computes=True)
    cases = {name: functools.partial(routed, **options) for name, options in ROUTERS.items()} | {"permuted": permuted}
    return {name: [with_gradients(case, fused) for fused in (True, False)] for name, case in cases.items()}


@pytest.fixture(scope="module")
def results():
    return in_own_process(fused_and_not)


@pytest.mark.parametrize("name", [*ROUTERS, "permuted"])
def test_values_and_gradients_are_megatrons(results, name):
    for fused, plain in zip(*results[name], strict=True):
        assert fused == pytest.approx(plain, rel=1e-4, abs=1e-5)


def noted(folder, name, kernel, *args, **kwargs):
    Path(folder, name).touch()
    return kernel(*args, **kwargs)


def with_fusions(recipe, fused, folder):
    from nemo_overlap.emulator.native import STAND_INS

    fdl.assign(recipe.model.config, moe_grouped_gemm=True, moe_permute_fusion=fused, moe_router_fusion=fused)
    STAND_INS.update({name: functools.partial(noted, folder, name, STAND_INS[name]) for name in KERNELS})


@pytest.mark.parametrize("token_dropping", [False, True], ids=["dropless", "dropping"])
def test_mixtral_trains_alike_with_the_fusions(token_dropping, tmp_path):
    def trained(fused):
        edit = functools.partial(with_fusions, fused=fused, folder=tmp_path)
        keys = dict(emulate=True, num_gpus_per_node=2, pp=1, ep=2, max_steps=2, token_dropping=token_dropping)
        return in_own_process(train, mixtral_8x7b_perf, edit, **keys), {path.name for path in tmp_path.iterdir()}

    (plain, without), (fused, called) = trained(fused=False), trained(fused=True)
    unused = {"_sort_chunks_by_map_kernel"} if token_dropping else set()  # chunks of one size are only transposed
    assert (without, called) == (set(), KERNELS - unused)
    assert fused.norms == pytest.approx(plain.norms, rel=1e-2)
    assert fused.losses == pytest.approx(plain.losses, rel=2e-3)
