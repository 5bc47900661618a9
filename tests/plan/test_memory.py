from dataclasses import replace
from statistics import median

import pytest

from benchmarks import published
from benchmarks.published import usual_overlaps
from nemo_overlap.plan.estimate.activations import chunks_in_flight
from nemo_overlap.plan.estimate.memory import GIB, Memory, estimate_memory, fits
from nemo_overlap.plan.records.hardware import CPU, GPUS
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.recipes import RECIPES
from tests.support.plans import layout_of

pytestmark = pytest.mark.quick

H100 = GPUS["h100"]
LLAMA = Job(RECIPES["llama3_70b_perf"].model, 8, 8, 128, 8192)
MIXTRAL = Job(RECIPES["mixtral_8x7b_perf"].model, 8, 8, 256, 4096)


def memory(job=LLAMA, gpu=H100, overlaps=None, **values):
    layout = layout_of(job, values)
    return estimate_memory(job, gpu, layout, replace(usual_overlaps(job, gpu, layout), **overlaps or {}))


def test_measured_peaks():
    """The figures are those of README.md and docs/planner.md, to the digit that they give."""
    misses = [
        abs(estimate_memory(*case.arguments).total_gib / float(case.row["peak_allocated_gib"]) - 1)
        for case in published.memory_runs()
    ]
    assert (len(misses), f"{median(misses):.1%}", f"{max(misses):.1%}") == (31, "0.1%", "0.9%")


def test_full_size_peaks():
    """The table in docs/planner.md: Megatron's defaults, our recipes' settings, and those with head room."""
    table = {}
    for case in published.full_size_peaks():
        megatrons = estimate_memory(*case.arguments)
        ours = estimate_memory(replace(case.job, config=ObservedConfig()), *case.arguments[1:])
        estimates = (megatrons.total_gib, ours.total_gib, ours.with_head_room_gib)
        table[case.row["model"]] = [f"{gib / float(case.row['peak_gib']) - 1:+.1%}" for gib in estimates]
    assert table == {"llama31_8b": ["-4.1%", "-9.9%", "+2.7%"], "nemotron4_15b": ["-8.1%", "-14.5%", "-2.4%"]}


def test_every_recommended_layout_is_within_its_gpu():
    assert [str(case) for case in published.recommended_layouts() if case.memory_share > 1] == []


def test_no_published_run_would_be_refused():
    assert [str(case) for case in published.published_runs() if case.memory_share > 1.1] == []


@pytest.mark.parametrize(
    ("changes", "bytes_each", "shards"),
    [
        ({}, 10, 64),
        ({"precision": "fp16"}, 12, 64),
        ({"config": ObservedConfig(use_precision_aware_optimizer=False)}, 12, 64),
        ({"config": ObservedConfig(use_distributed_optimizer=False)}, 12, 1),
    ],
)
def test_optimizer_state(changes, bytes_each, shards):
    expected = LLAMA.model.parameters * bytes_each / shards / GIB
    assert memory(replace(LLAMA, **changes)).optimizer == pytest.approx(expected)


def test_fp32_gradients_take_two_more_bytes_each():
    extra = memory(replace(LLAMA, grad_reduce_in_fp32=True)).gradients - memory().gradients
    assert extra == pytest.approx(2 * LLAMA.model.parameters / GIB)


def test_fp8_weights_need_a_transpose_only_before_blackwell():
    fp8, b200 = replace(LLAMA, precision="fp8"), GPUS["b200"]
    assert memory(fp8).weights == memory().weights
    assert memory(fp8, b200).weights < 0.55 * memory().weights
    assert memory(replace(LLAMA, precision="mxfp8"), b200).weights > 1.9 * memory().weights


def test_fsdp_shards_weights_and_gradients():
    assert memory(fsdp=True).weights < memory().weights / 10
    assert memory(fsdp=True).gradients < memory().gradients / 10


def test_expert_parallelism_splits_weights_but_not_the_optimizer():
    assert memory(MIXTRAL, ep=8).weights < memory(MIXTRAL).weights / 6
    assert memory(MIXTRAL, ep=8).optimizer == pytest.approx(memory(MIXTRAL).optimizer)


@pytest.mark.parametrize("saver", [{"cp": 2}, {"recompute_layers": 44}, {"offload_layers": 41}])
def test_ways_to_halve_activations(saver):
    assert memory(tp=4, **saver).activations == pytest.approx(memory(tp=4).activations / 2, rel=0.05)


def test_recompute_layers_count_for_each_chunk():
    whole_chunks = memory(tp=4, pp=4, vp=5, recompute_layers=4)
    assert whole_chunks.activations < memory(tp=4, pp=4, vp=5).activations / 10


@pytest.mark.parametrize(
    ("micro_batches", "vp", "rank", "expected"),
    [(32, 1, 0, 4), (32, 1, 3, 1), (2, 1, 0, 2), (32, 5, 0, 23), (32, 5, 3, 17), (4, 5, 0, 20)],
)
def test_chunks_in_flight_on_four_stages(micro_batches, vp, rank, expected):
    assert chunks_in_flight(LLAMA, micro_batches, 4, vp, rank) == expected


def test_deferral_holds_logits_on_the_last_stage():
    def deferring(count):
        return memory(tp=4, pp=4, vp=5, overlaps={"deferred_micro_batches": count})

    logits, hidden_state = 2 * 8192 * 128256 / 4 / GIB, 2 * 8192 * 8192 / 4 / GIB
    each = logits + 3 * hidden_state
    assert deferring(0).logits == 0  # the first stage is the worst
    assert deferring(30).logits == pytest.approx(30 * each + logits + hidden_state)  # and the one that is running
    assert deferring(1000).logits == pytest.approx(32 * each)  # a step has no more


def test_userbuffers_come_with_tp_overlap():
    assert memory(tp=4, cp=2).userbuffers == 0.75
    assert memory(tp=4, cp=2, overlaps={"tp": False}).userbuffers == 0


def test_fits_leaves_head_room():
    def of(gib):
        return Memory(gib, 0, 0, 0, 0, 0)

    assert fits(of(68), H100)
    assert not fits(of(77), H100)
    assert fits(of(77), CPU)
