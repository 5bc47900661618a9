"""Preflight must fail on what no rule has seen. Each fault is put in after the plan has been checked and applied."""

import pytest

from nemo_overlap.recipes import gpt3_5b_perf, llama3_8b_perf, mixtral_8x7b_perf, nemotron3_8b_perf
from tests.support import sabotage
from tests.support.plans import codes, message

pytestmark = pytest.mark.ranks


def overwrite(part, **values):
    return sabotage.Overwrite, part, values


def assert_fails(result, code, *words):
    assert (result.plan.ok, result.ok, result.verdict) == (True, False, "failed")
    assert codes(result, "error") == {code}
    assert [word for word in words if word not in message(result, code)] == []


def test_the_gpt3_layer_flag(preflight):
    result = preflight(gpt3_5b_perf(gpu="h100"), overwrite("config", use_transformer_engine_full_layer_spec=True))
    assert_fails(
        result, "job-raises", "No module named 'nemo.collections.nlp'", "nemo/collections/llm/gpt/model/base.py:"
    )
    assert len(message(result, "job-raises")) < 500


def test_averaging_under_fsdp(preflight):
    result = preflight(llama3_8b_perf(gpu="h100", fsdp=True), overwrite("ddp", average_in_collective=True))
    assert_fails(result, "job-raises", "'NoneType' object has no attribute 'size'", "megatron_fsdp.py:")


def test_the_precision_aware_optimizer_under_fsdp(preflight):
    fault = overwrite("optimizer", use_precision_aware_optimizer=True)
    result = preflight(llama3_8b_perf(gpu="h100", fsdp=True), fault)
    assert_fails(result, "weights-not-updated", "embedding.word_embeddings.weight")
    assert result.to_dict()["ranks"][0]["weights_updated"] is False


def test_the_whole_model_gather_under_fsdp(preflight):
    result = preflight(llama3_8b_perf(gpu="h100", precision="fp8"), (sabotage.GatherWholeModel,))
    assert_fails(result, "job-raises", "No buffer found for bucket_id")


def test_a_peak_that_does_not_fit(preflight):
    recipe = llama3_8b_perf(
        gpu="h100", cp=1, tp=1, micro_batch_size=2, recompute="none", offload_layers=0, fsdp=False, memory_check=False
    )
    assert_fails(preflight(recipe), "peak-does-not-fit", "of 79.6 on one h100")


def test_a_weight_that_gets_no_gradient(preflight):
    result = preflight(llama3_8b_perf(gpu="h100", overlap_grad_reduce=False), (sabotage.AddUnusedWeight,))
    assert_fails(result, "weights-not-updated", "spare")


def test_stages_that_lose_layers(preflight):
    result = preflight(llama3_8b_perf(gpu="h100", pp=4, vp=1, pipeline_split="even"), (sabotage.LoseLayers,))
    assert_fails(result, "layers-missing", "7 + 7 + 7 + 7 = 28 layers, and the model has 32")


@pytest.mark.parametrize(
    ("keys", "part", "values"),
    [
        (dict(), "config", dict(tp_comm_overlap=False)),
        (dict(), "ddp", dict(overlap_param_gather=False)),
        (dict(overlap_param_gather=False), "ddp", dict(overlap_grad_reduce=False)),
        (dict(pp=4, vp=2), "config", dict(overlap_p2p_comm=False)),
        (dict(pp=2, vp=1, defer_embedding_wgrad_compute=True), "config", dict(defer_embedding_wgrad_compute=False)),
    ],
)
def test_an_overlap_that_does_not_happen(preflight, keys, part, values):
    result = preflight(nemotron3_8b_perf(gpu="h100", **keys), overwrite(part, **values))
    assert_fails(result, "overlap-missing", f"{next(iter(values))}=True")


@pytest.mark.parametrize(("callback", "said"), [(sabotage.CallMissingKernel, "swiglu"), (sabotage.FillMemory, "2 GB")])
def test_a_limit_of_the_emulator_is_neither_a_fault_nor_a_pass(preflight, callback, said):
    result = preflight(llama3_8b_perf(gpu="h100"), (callback,))
    assert (result.ok, result.verdict, codes(result, "error")) == (False, "undecided", set())
    assert said in message(result, "emulator-limit")


def test_levers_that_are_not_pulled(preflight):
    recipe = mixtral_8x7b_perf(gpu="b200", ep_overlap=True, recompute_modules="layernorm")
    recipe.model.config.num_layers = 2
    fault = overwrite("config", moe_router_fusion=False, recompute_modules=["core_attn"])
    result = preflight(recipe, fault, (sabotage.NoSchedulePlans,))
    assert codes(result, "error") == {"lever-missing", "overlap-missing"}
    said = " ".join(finding.message for finding in result.findings if finding.level == "error")
    assert all(lever in said for lever in ("ep_overlap=True", "recompute_modules=layernorm", "moe_router_fusion=True"))
