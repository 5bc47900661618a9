"""The rules, reasons and prices of the levers for speed."""

from dataclasses import replace

import pytest

from nemo_overlap.plan.better_plans import smaller_gains
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import MATHEMATICS, SPEED, STATE
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.resume import FROM_THE_RECORD, ResumeState, resolve_resumed
from tests.support.plans import codes, job_and_request, message, plan_of

pytestmark = pytest.mark.quick

MOE = dict(name="mixtral_8x7b")
ACROSS_NODES = dict(num_gpus_per_node=4, **MOE)  # so EP 8 leaves the NVLink domain
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def gain(plan, than):
    return than.estimate["step_s"] / plan.estimate["step_s"] - 1


def test_a_heavy_output_layer_gets_balanced_stages_at_nvidias_sizes():
    plan, even = plan_of("nemotron3_22b"), plan_of("nemotron3_22b", pipeline_split="even")
    assert gain(plan, even) >= 0.10
    assert (plan.layout.tp, plan.layout.pp) == (even.layout.tp, even.layout.pp)
    assert sum(plan.layout.stated_chunks) == 40 and plan.layout.vp < even.layout.vp
    assert (plan.origins["tp"], plan.origins["pipeline_split"]) == ("published", "derived")
    assert plan.layout == plan_of("nemotron3_22b", pipeline_split="auto").layout


def test_a_smaller_gain_leaves_the_published_layout_and_names_keys_that_give_it():
    keys = dict(precision="fp8", gpu="h100")
    plan = plan_of(**keys)
    (note,) = smaller_gains(plan, job_and_request(**keys)[1])
    split = note.message.split("'")[1]
    assert (plan.layout.pipeline_split, plan.origins["vp"]) == ("even", "published")
    assert f"{gain(plan_of(**keys, pipeline_split=split), plan):.1%} with pipeline_split=" in note.message
    assert 0.01 < gain(plan_of(**keys, pipeline_split=split), plan) < 0.10


@pytest.mark.parametrize(("name", "pp"), [("llama3_70b", 3), ("llama31_405b", 12), ("mixtral_8x22b", 6)])
def test_pp_need_not_divide_the_layers(name, pp):
    plan = plan_of(name, pp=pp, num_nodes=24 * 4, global_batch_size=768)
    assert plan.ok and sum(plan.layout.stated_chunks) == plan.job.model.layers
    assert len(plan.layout.stated_chunks) == pp * plan.layout.vp


def test_a_split_that_contradicts_vp_is_refused_and_not_estimated():
    plan = plan_of(pp=4, vp=1, pipeline_split="E(t*10|)*7t*10L")
    assert "Set vp=2" in message(plan, "pipeline-layout") and plan.predicted.step is None


def test_expert_overlap_is_a_default_only_from_a_gain_of_five_percent():
    inside, across = plan_of(**MOE), plan_of(**ACROSS_NODES)
    assert not inside.overlap.ep_overlap and 0 < gain(plan_of(ep_overlap=True, **MOE), inside) < 0.05
    off = plan_of(ep_overlap=False, **ACROSS_NODES)
    assert across.overlap.ep_overlap and gain(across, off) >= 0.05
    assert across.estimate["peak_memory_gib"] > off.estimate["peak_memory_gib"]


def test_expert_overlap_takes_more_connections_than_tp_would_and_pays_for_it():
    on, off = (plan_of("mixtral_8x22b", ep_overlap=each) for each in (True, False))
    assert (on.env[CONNECTIONS], off.env[CONNECTIONS]) == ("8", "1")
    assert gain(on, off) < 0


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("ep-overlap-needs-ep", dict(name="llama3_8b")),
        ("ep-overlap-needs-ep", dict(ep=1, **MOE)),
        ("ep-overlap-schedule", dict(pp=4, vp=1, **MOE)),
        ("ep-overlap-schedule", dict(gpu="b200", tp=1, pp=1, cp=1, global_batch_size=64, **MOE)),
        ("ep-overlap-conflict", dict(recompute="full", **MOE)),
        ("ep-overlap-conflict", dict(recompute_modules="moe", **MOE)),
        ("ep-overlap-conflict", dict(cuda_graphs=True, token_dropping=True, **MOE)),
        ("ep-overlap-conflict", dict(gpu="b200", precision="nvfp4", token_dropping=True, **MOE)),
        ("ep-overlap-model", dict(config={"moe_token_dispatcher_type": "allgather"}, **MOE)),
    ],
)
def test_expert_overlap_that_would_fail_or_bypass_a_setting_is_turned_off(code, keys):
    plan = plan_of(ep_overlap=True, **keys)
    assert plan.ok and not plan.overlap.ep_overlap and code in codes(plan, "warning")


def test_expert_overlap_takes_the_place_of_published_graphs():
    keys = dict(gpu="b200", token_dropping=True, **MOE)
    plan = plan_of(ep_overlap=True, **keys)
    assert plan_of(**keys).layout.cuda_graphs and plan.overlap.ep_overlap and not plan.layout.cuda_graphs


def test_experts_get_fused_kernels_where_those_apply():
    def kernels(**keys):
        return [
            plan_of(**MOE, **keys).companions[f"moe_{name}"]
            for name in ("grouped_gemm", "permute_fusion", "router_fusion")
        ]

    assert kernels(ep=4) == [True, True, True]
    assert kernels(ep=8, deterministic=True) == kernels(ep=8, precision="fp16") == [False, True, False]
    assert "moe_grouped_gemm" not in plan_of().companions


def test_the_warm_up_overlaps_by_default_only_from_a_gain_of_five_percent():
    short = dict(name="nemotron4_340b", gpu="gb200")
    assert gain(plan_of(**short), plan_of(**short, overlap_p2p_comm_warmup_flush=False)) >= 0.05
    assert not plan_of().overlap.overlap_p2p_comm_warmup_flush
    assert 0 < gain(plan_of(overlap_p2p_comm_warmup_flush=True), plan_of()) < 0.05


def test_fsdp_over_many_racks_shards_inside_each():
    keys = dict(gpu="gb200", num_nodes=256, fsdp=True, tp=1)
    plan, whole = plan_of(**keys), plan_of(**keys, optimizer_instances=1)
    assert plan.layout.gpus // plan.layout.optimizer_instances == 64 and gain(plan, whole) > 0.01
    assert plan.estimate["memory_gib"]["optimizer"] == pytest.approx(16 * whole.estimate["memory_gib"]["optimizer"])
    assert plan_of(**keys | dict(num_nodes=16)).layout.optimizer_instances == 1


def test_cheap_modules_are_recomputed_before_whole_layers():
    keys = dict(num_nodes=4, tp=1, pp=4, cp=1, ep=4, vp=2, micro_batch_size=1, **MOE)
    tight = dict(spare_memory_gib=79.6 - plan_of(**keys, recompute="none").estimate["memory_with_head_room_gib"] + 2)
    plan, in_full = plan_of(**keys, **tight), plan_of(**keys, **tight, recompute_modules="none")
    assert (plan.layout.recompute, in_full.layout.recompute) == ("selective", "full")
    assert plan.ok and gain(plan, in_full) > 0.01


@pytest.mark.parametrize(
    "typed", ["moe_act+layernorm", "LayerNorm, moe_act", ["layernorm", "moe_act"], "['layernorm','moe_act']"]
)
def test_modules_as_people_type_them(typed):
    layout = plan_of(ep=4, recompute_modules=typed, **MOE).to_dict()["layout"]
    assert (layout["recompute"], layout["recompute_modules"]) == ("selective", ["moe_act", "layernorm"])


def test_modules_that_are_wrong_or_idle_are_named():
    with pytest.raises(JobError, match=r"Did you mean layernorm\?$"):
        plan_of(recompute_modules="layer_norm")
    assert "Choose from mlp" in message(plan_of(recompute_modules="moe"), "recompute-fields")
    assert "does nothing" in message(plan_of(recompute_modules="mlp", recompute="none"), "recompute-fields")


@pytest.mark.parametrize(("precision", "has_time"), [("fp8_current", True), ("fp8_block", False), ("nvfp4", False)])
def test_only_a_precision_with_published_runs_gets_a_time(precision, has_time):
    plan = plan_of(gpu="gb200", precision=precision)
    assert codes(plan) == set() and plan.estimate["peak_memory_gib"]
    assert (plan.estimate["step_s"] is not None) == has_time


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("precision-unsupported", dict(precision="nvfp4")),
        ("precision-unsupported", dict(gpu="l40s", precision="fp8_block")),
        ("fp8-shape", dict(precision="fp8_block", tp=4, cp=1, micro_batch_size=1, seq_length=4096 + 64)),
        ("fp8-shape", dict(gpu="b200", precision="nvfp4", tp=1, cp=1, micro_batch_size=1, seq_length=4096 + 16)),
        ("fp8-shape", dict(name="llama3_8b", precision="fp8_current", tp=1, cp=1, micro_batch_size=1, seq_length=4104)),
        ("nvfp4-conflict", dict(gpu="b200", precision="nvfp4", recompute="full")),
        ("nvfp4-conflict", dict(gpu="b200", precision="nvfp4", **MOE)),
        ("recompute-fields", dict(gpu="b200", precision="nvfp4", recompute_modules="mlp")),
        ("cuda-graphs-conflict", dict(precision="fp8_current", cuda_graphs=True, token_dropping=True, **MOE)),
    ],
)
def test_what_a_precision_cannot_do_is_refused(code, keys):
    assert code in codes(plan_of(**keys), "error")


def resumed(before, name, reshardable=True, without=(), **keys):
    pins = before.pins().only([*MATHEMATICS, *STATE, *SPEED]).without(without).because(FROM_THE_RECORD)
    job, request = job_and_request(name, gpu="h100", **keys)
    state = ResumeState(pins, reshardable=reshardable, recipe=job.recipe)
    return resolve_resumed(replace(job, run_dir="/runs/x"), Hardware(GPUS["h100"]), request, state)


@pytest.mark.parametrize("reshardable", [True, False])
def test_a_resumed_run_keeps_its_levers(reshardable):
    levers = dict(
        ep_overlap=True, overlap_p2p_comm_warmup_flush=True, optimizer_instances=2, recompute_modules="layernorm"
    )
    before = plan_of(pipeline_split="Et*4|(t*4|)*5t*5|tttL", **levers, **MOE)
    after = resumed(before, MOE["name"], reshardable, pipeline_split="auto")
    assert after.ok and (after.layout, after.overlap) == (before.layout, before.overlap)
    assert after.origins["ep_overlap"] == after.origins["pipeline_split"] == "record"


@pytest.mark.parametrize(("name", "keys"), [("nemotron3_22b", {}), ("mixtral_8x7b", dict(ep=4))])
def test_a_run_from_before_the_levers_keeps_its_stages_and_its_experts(name, keys):
    newer = [each for each in (*STATE, *SPEED) if each.name.startswith(("pipeline_split", "optimizer_inst", "moe_"))]
    after = resumed(plan_of(name, pipeline_split="even", **keys), name, reshardable=False, without=newer)
    assert after.ok and after.layout.pipeline_split == "even"
    assert not any(value for setting, value in after.companions.items() if setting.startswith("moe_"))


def test_a_run_from_before_the_levers_gains_no_overlap_unasked():
    before = plan_of(**ACROSS_NODES)
    newer = [OverlapSettings.ep_overlap, OverlapSettings.overlap_p2p_comm_warmup_flush]
    after = resumed(before, without=newer, **ACROSS_NODES)
    assert after.ok and before.overlap.ep_overlap and not after.overlap.ep_overlap


@pytest.mark.parametrize("keys", [dict(deterministic=True), dict(precision="fp16")])
def test_a_resumed_run_drops_the_fused_router_where_it_no_longer_suits(keys):
    assert resumed(plan_of(**MOE), **MOE).companions["moe_router_fusion"]
    assert not resumed(plan_of(**MOE), **MOE, **keys).companions["moe_router_fusion"]


def test_biases_and_sinkhorn_routing_keep_their_unfused_kernels():
    plan = plan_of(ep=4, config=dict(add_bias_linear=True, moe_router_load_balancing_type="sinkhorn"), **MOE)
    assert plan.ok and not (plan.companions["moe_grouped_gemm"] or plan.companions["moe_router_fusion"])


def test_selective_recompute_of_nothing_is_named():
    assert "takes core_attn" in message(plan_of(recompute="selective", recompute_modules="none"), "recompute-fields")
