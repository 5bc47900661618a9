from dataclasses import replace
from statistics import quantiles

import pytest

from benchmarks import published
from benchmarks.newer_runs import newer_runs
from benchmarks.published import usual_overlaps
from nemo_overlap.plan.estimate.fitted import DENSE, WITH_EXPERTS
from nemo_overlap.plan.estimate.flops import model_flops_per_token
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.records.hardware import CPU, GPUS
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.recipes import RECIPES
from tests.support.plans import layout_of

pytestmark = pytest.mark.quick

H100 = GPUS["h100"]
LLAMA = Job(RECIPES["llama3_70b_perf"].model, 8, 8, 128, 8192)
MIXTRAL = Job(RECIPES["mixtral_8x7b_perf"].model, 8, 8, 256, 4096)
USUAL = dict(tp=4, pp=4, vp=5, cp=2)


def step(job=LLAMA, gpu=H100, overlaps=None, **values):
    layout = layout_of(job, values)
    return estimate_step(job, gpu, layout, replace(usual_overlaps(job, gpu, layout), **overlaps or {}))


@pytest.mark.parametrize(("has_experts", "quoted", "target"), [(False, DENSE, 0.04), (True, WITH_EXPERTS, 0.15)])
def test_the_quoted_errors_cover_the_published_runs(has_experts, quoted, target):
    """Fails when the model has changed and benchmarks/fit_time_model.py has not been run since."""
    cases = [
        case for case in (*published.published_runs(), *newer_runs()) if bool(case.job.model.experts) == has_experts
    ]
    misses = [
        abs(estimate_step(*case.arguments).tokens_per_s_per_gpu / float(case.row["tokens_per_s_per_gpu"]) - 1)
        for case in cases
        if case.years == 0  # the product plans for NeMo 2
    ]
    deciles = quantiles(misses, n=10)
    assert len(cases) == quoted.runs
    assert deciles[4] <= quoted.median_error <= target
    assert deciles[8] <= quoted.p90_error
    assert DENSE.p90_error <= 0.12


def test_flops_agree_with_the_pages_that_count_causal_attention():
    cases = [case for case in published.published_runs() if case.row["flops_convention"] == "causal"]
    assert {bool(case.job.model.experts) for case in cases} == {False, True}
    for case in cases:
        flops = 1e12 * float(case.row["tflops_per_gpu"]) / float(case.row["tokens_per_s_per_gpu"])
        assert model_flops_per_token(case.job.model, case.job.seq_length) == pytest.approx(flops, rel=0.02)


def test_parts_sum_to_the_step_and_none_is_negative():
    for case in published.recommended_layouts():
        estimate = estimate_step(*case.arguments)
        assert sum(estimate.parts.values()) == pytest.approx(estimate.step_s)
        assert min(estimate.parts.values()) >= 0
        assert set(estimate.total_s) == {"tp", "pp", "dp", "cp", "ep"}
        assert all(estimate.exposed_s[kind] <= total + 1e-12 for kind, total in estimate.total_s.items())


@pytest.mark.parametrize(
    ("overlap", "kind"), [("tp", "tp"), ("p2p", "pp"), ("grad_reduce", "dp"), ("param_gather", "dp")]
)
def test_turning_an_overlap_off_exposes_its_communication(overlap, kind):
    on, off = step(**USUAL), step(**USUAL, overlaps={overlap: False})
    assert off.exposed_s[kind] > 1.2 * on.exposed_s[kind]
    assert off.step_s > on.step_s
    assert off.compute_s == on.compute_s


def test_one_gpu_communicates_nothing():
    alone = step(replace(LLAMA, num_nodes=1, gpus_per_node=1))
    assert set(alone.total_s.values()) == {0}
    assert alone.bubble_s == 0


def test_interleaving_divides_the_bubble():
    assert step(tp=4, pp=4, vp=5).bubble_s == pytest.approx(step(tp=4, pp=4).bubble_s / 5)


def test_deferral_fills_part_of_the_bubble():
    assert 0 < step(**USUAL, overlaps={"deferred_micro_batches": 22}).bubble_s < step(**USUAL).bubble_s


def test_full_recompute_adds_about_a_forward_pass():
    assert 1.25 < step(**USUAL, recompute="full").compute_s / step(**USUAL).compute_s < 1.35


def test_offload_is_cheap_only_beside_a_grace_cpu():
    values = dict(fsdp=True, offload_layers=40)
    assert step(gpu=GPUS["b200"], **values).offload_s > 10 * step(gpu=GPUS["gb200"], **values).offload_s > 0


def test_a_stated_link_rate_slows_only_what_leaves_the_node():
    usual, slow = step(**USUAL), step(replace(LLAMA, link_gbps=50), **USUAL)
    assert slow.total_s["pp"] > 7 * usual.total_s["pp"]
    assert slow.total_s["dp"] > 5 * usual.total_s["dp"]
    assert (slow.total_s["tp"], slow.total_s["cp"]) == (usual.total_s["tp"], usual.total_s["cp"])


def test_a_group_that_leaves_the_node_is_slower_unless_the_rack_is_one_domain():
    def slowdown(gpu):
        wide = step(replace(MIXTRAL, num_nodes=16, gpus_per_node=4), gpu, ep=8)
        return wide.total_s["ep"] / step(MIXTRAL, gpu, ep=8).total_s["ep"]

    assert slowdown(GPUS["b200"]) > 3
    assert slowdown(GPUS["gb200"]) == 1


def test_cuda_graphs_remove_the_wait_for_the_host():
    short = replace(LLAMA, seq_length=1024)
    assert step(short, **USUAL).launch_s > step(short, **USUAL).compute_s
    assert step(short, **USUAL, cuda_graphs=True).launch_s == pytest.approx(0, abs=1e-9)


def test_mfu_is_of_the_precision_in_use():
    bf16, fp8 = step(**USUAL), step(replace(LLAMA, precision="fp8"), **USUAL)
    assert fp8.mfu / bf16.mfu == pytest.approx(bf16.step_s / fp8.step_s / 2, rel=0.01)


@pytest.mark.parametrize(
    ("job", "gpu"),
    [
        (LLAMA, CPU),
        (LLAMA, GPUS["rtx-pro-6000"]),
        (replace(LLAMA, precision="fp8"), GPUS["a100"]),
        (replace(LLAMA, precision="fp32"), H100),
        (replace(LLAMA, model=replace(LLAMA.model, is_standard_transformer=False)), H100),
    ],
)
def test_no_estimate_without_a_basis(job, gpu):
    assert step(job, gpu, **USUAL) is None


def test_a_window_saves_attention_only_on_longer_sequences():
    def gain(tokens):
        job = replace(LLAMA, seq_length=tokens)
        windowed = replace(job, model=replace(job.model, window=4096, windowed_layers=job.model.layers))
        return step(job, tp=8).compute_s / step(windowed, tp=8).compute_s

    assert gain(4096) == 1
    assert gain(131072) > 2


def test_deepseek_has_its_published_size_and_flops():
    case = next(case for case in newer_runs() if case.row["note"] == "w/o MTP")
    flops = 1e12 * float(case.row["tflops_per_gpu"]) / float(case.row["tokens_per_s_per_gpu"])
    assert case.job.model.parameters == pytest.approx(671e9, rel=0.002)
    assert model_flops_per_token(case.job.model, 4096) == pytest.approx(flops, rel=0.01)


def test_real_text_loads_experts_unevenly_unless_they_drop_tokens():
    even = step(replace(MIXTRAL, synthetic_data=True), ep=8).compute_s
    assert step(replace(MIXTRAL, config=ObservedConfig(moe_pad_expert_input_to_capacity=True)), ep=8).compute_s == even
    assert step(MIXTRAL, ep=8).compute_s > 1.1 * even
