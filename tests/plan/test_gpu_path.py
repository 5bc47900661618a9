"""Settings that only a GPU job has, and that once crashed it or trained it wrongly."""

import csv
from dataclasses import replace
from statistics import median

import pytest

from benchmarks.sweep import MEDIAN_BOUND, REAL_DATA, TRACES, WORST_BOUND
from nemo_overlap.plan.estimate.memory import estimate_stage_memory
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes import RECIPES
from tests.support.plans import codes, message, plan_of, ranked

pytestmark = pytest.mark.quick

FSDP = dict(name="llama3_70b", gpu="gb200")


def test_fsdp_gets_neither_averaging_nor_the_precision_aware_optimizer():
    def both(plan):
        return plan.companions["average_in_collective"], plan.companions["use_precision_aware_optimizer"]

    assert plan_of(**FSDP).layout.fsdp
    assert both(plan_of(**FSDP)) == both(plan_of(**FSDP, fsdp=True, grad_reduce_in_fp32=True)) == (False, False)
    assert both(plan_of()) == (True, True)


def test_asking_for_them_under_fsdp_is_answered():
    assert codes(plan_of(**FSDP, config={"use_precision_aware_optimizer": True}), "error") == {"fsdp-precision-aware"}
    averaged = plan_of(**FSDP, config={"average_in_collective": True})
    assert (codes(averaged, "warning"), averaged.companions["average_in_collective"]) == ({"fsdp-averaging"}, False)


def test_without_our_callback_fsdp_needs_fp32_gradients():
    stock = dict(name="llama3_8b", fsdp=True, request={"mode": "stock"})
    assert codes(plan_of(**stock), "error") == {"fsdp-gradients"}
    assert plan_of(**stock, grad_reduce_in_fp32=True).ok
    assert codes(plan_of(**stock | {"name": "gpt3_5b"}, grad_reduce_in_fp32=True), "error") == {"fsdp-gradients"}


def test_without_our_callback_the_precision_aware_optimizer_is_warned_of():
    assert "precision-aware-resume" in codes(plan_of(**REAL_DATA, request={"mode": "stock"}), "warning")
    assert codes(plan_of(**REAL_DATA)) == set()


def test_fsdp_cannot_spread_experts():
    assert "fsdp-with-experts" in codes(plan_of("mixtral_8x7b", fsdp=True, pp=1, ep=8), "error")


def test_a_job_that_saves_never_gets_fsdp_and_is_told_why():
    plan = plan_of(**FSDP, **REAL_DATA)
    assert plan.ok
    assert not plan.layout.fsdp
    assert "cannot resume" in plan.reasons["fsdp"]
    assert not any(layout.fsdp for layout in ranked(plan.job, GPUS["gb200"], {}))
    assert "cannot resume" in message(plan_of(**FSDP, **REAL_DATA, fsdp=True), "fsdp-checkpoint")
    assert not plan_of(**FSDP, **REAL_DATA, fsdp=True).ok


def test_tes_cross_entropy_is_for_benchmarks_only():
    assert plan_of().companions["cross_entropy_fusion_impl"] == "te"
    assert plan_of(**REAL_DATA).companions["cross_entropy_fusion_impl"] == "native"
    assert codes(plan_of(**REAL_DATA, config={"cross_entropy_fusion_impl": "te"})) == {"te-cross-entropy"}
    benchmark, real = (plan_of("llama3_8b", cp=2, **keys).estimate["peak_memory_gib"] for keys in ({}, REAL_DATA))
    assert real - benchmark == pytest.approx(4 * 4096 * 128256 / 2**30)


@pytest.mark.parametrize(
    ("keys", "published"),
    [
        (dict(name="llama3_70b", global_batch_size=256), dict(tp=1, pp=4, vp=5, cp=1)),
        (dict(name="llama31_405b", num_nodes=64, global_batch_size=1536), dict(tp=2, pp=8, vp=4, cp=2)),
    ],
)
def test_a_plan_over_the_gpus_memory_cannot_run_though_nvidia_published_it(keys, published):
    job = dict(gpu="gb300", precision="mxfp8", **keys)
    assert plan_of(**job).estimate["memory_with_head_room_gib"] <= GPUS["gb300"].memory_gib
    pinned = dict(published, fsdp=False, micro_batch_size=1, recompute="none")
    assert "out-of-memory" in codes(plan_of(**job, **pinned), "error")
    assert plan_of(**job, **pinned, memory_check=False).ok


def test_no_default_is_over_its_gpus_memory():
    plans = [
        plan_of(name.removesuffix("_perf"), gpu, precision=precision)
        for name in RECIPES
        for gpu, precision in (("h100", "fp8"), ("b200", "mxfp8"), ("gb200", "fp8"), ("gb300", "mxfp8"))
    ]
    assert [p.title for p in plans if not p.ok or p.estimate["peak_memory_gib"] > GPUS[p.gpu].memory_gib] == []


@pytest.mark.parametrize(
    ("keys", "bytes_each"), [({"precision": "mxfp8"}, 2), ({"config": {"fp8_param_gather": False}}, 1)]
)
def test_fsdp_keeps_a_quantised_copy_of_every_layer(keys, bytes_each):
    plan = plan_of(**dict(name="llama3_8b", gpu="b200", fsdp=True, precision="fp8") | keys)
    assert plan.estimate["memory_gib"]["weights"] > bytes_each * 6.98e9 / 2**30


def test_nvidias_run_with_token_dropping_proves_nothing_for_a_dropless_one(monkeypatch):
    monkeypatch.setattr("nemo_overlap.plan.records.estimate.CONTEXT_GIB", 30)  # so that little is left
    assert plan_of("mixtral_8x7b", token_dropping=True).layout.recompute_layers == 0
    assert plan_of("mixtral_8x7b").estimate["memory_with_head_room_gib"] <= GPUS["h100"].memory_gib


def test_the_speed_settings_of_nvidias_scripts():
    fsdp_405b = plan_of("llama31_405b", "gb200", precision="fp8", num_nodes=32, global_batch_size=256)
    for plan, expected in ((fsdp_405b, "1"), (plan_of("nemotron4_340b"), "1"), (plan_of("llama31_405b"), None)):
        assert plan.env.get("NVTE_NORM_FWD_USE_CUDNN") == plan.env.get("NVTE_NORM_BWD_USE_CUDNN") == expected
    assert plan_of("nemotron4_340b").settings["tp_comm_overlap_cfg"] == {}


def test_the_estimate_agrees_with_every_peak_that_the_sweep_traced():
    def miss(row):
        keys = dict(pair.split("=") for pair in row["keys"].split())
        cache = {"keep_fp8_transpose_cache": keys.pop("keep_fp8_transpose_cache") == "True"}
        plan = plan_of(row["recipe"].removesuffix("_perf"), **keys)
        layout = replace(plan.layout, **cache)
        overlaps = overlaps_in_force(plan.job, layout, plan.overlap, plan.context)
        estimate = estimate_stage_memory(plan.job, GPUS[plan.gpu], layout, overlaps, int(row["stage"]))
        return abs(estimate.total_gib / float(row["peak_gib"]) - 1)

    with TRACES.open() as rows:
        misses = list(map(miss, csv.DictReader(rows)))
    assert len(misses) > 200
    assert median(misses) <= MEDIAN_BOUND
    assert max(misses) <= WORST_BOUND


def test_what_a_rehearsal_needs_the_emulator_for():
    def rehearsal(**keys):
        job, request = describe(RECIPES["llama3_70b_perf"], user_pins({"rehearse": True} | keys))
        return resolve_before_launch(job, request)

    assert "Add emulate=True" in message(rehearsal(fsdp=True), "rehearsal-needs-gpu")
    assert codes(rehearsal(fsdp=True, emulate=True)) == set()
    assert codes(rehearsal(cuda_graphs=True, emulate=True)) == {"rehearsal-needs-gpu"}
    assert (rehearsal(tp=2).settings["tp_comm_overlap"], rehearsal(tp=2).companions) == (False, {})
    assert rehearsal(tp=2, emulate=True).settings["tp_comm_overlap"]
    assert rehearsal(emulate=True).companions == plan_of().companions
    assert rehearsal(rehearse=False, emulate=True).job.model == plan_of().job.model
