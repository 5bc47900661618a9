"""The memory that a run that saves leaves spare, and what it will not spend memory on."""

from dataclasses import replace

import pytest

from benchmarks.sweep import REAL_DATA, WORST_BOUND
from nemo_overlap.plan.estimate.margin import spare_gib
from nemo_overlap.plan.estimate.memory import keeps_margin
from nemo_overlap.plan.records.estimate import CONTEXT_GIB, FRAGMENTATION, Memory
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resume import FROM_THE_RECORD
from nemo_overlap.plan.resume_layout import resolve_for_checkpoint
from nemo_overlap.plan.rules.context_parallel import decide_context
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.search.layout_keys import launch_keys
from tests.support.plans import codes, job_and_request, message, plan_of

pytestmark = pytest.mark.quick

LONG_70B = dict(name="llama31_70b", gpu="h200", num_nodes=24, seq_length=32768)
FULLEST = dict(tp=4, pp=4, vp=10, cp=2, recompute="none", wgrad_deferral_limit=16)  # of LONG_70B: 140 GiB


def saving(name="llama3_70b", gpu="h100", **keys):
    return plan_of(name, gpu, **REAL_DATA | keys)


def left_gib(plan):
    return GPUS[plan.gpu].memory_gib - plan.estimate["memory_with_head_room_gib"]


def gain(faster, slower):
    return slower.estimate["step_s"] / faster.estimate["step_s"] - 1


def extra_gib(fuller, leaner):
    return fuller.estimate["peak_memory_gib"] - leaner.estimate["peak_memory_gib"]


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_the_default_margin_covers_the_memory_models_worst_error(gpu):
    job = job_and_request(**REAL_DATA)[0]
    fullest = (gpu.memory_gib - spare_gib(job, gpu) - CONTEXT_GIB) / (1 + FRAGMENTATION)
    assert not keeps_margin(job, gpu, Memory(fullest + 0.01, 0, 0, 0, 0, 0))
    assert Memory(fullest / (1 - WORST_BOUND), 0, 0, 0, 0, 0).with_head_room_gib <= gpu.memory_gib


def test_the_long_70b_run_keeps_its_margin_for_under_a_percent():
    kept, spent = (saving(**LONG_70B, pipeline_split="even", spare_memory_gib=gib) for gib in (None, 0))
    assert left_gib(spent) < 1
    assert left_gib(kept) >= kept.estimate["spare_memory_gib"] == 9
    assert not kept.settings["defer_embedding_wgrad_compute"]
    assert 0 < gain(spent, kept) < 0.01
    assert codes(kept) == codes(spent) == set()


@pytest.mark.parametrize(
    ("name", "gpu", "keys"),
    [
        ("llama3_70b", "h100", {"precision": "fp8"}),  # a published layout
        ("nemotron4_340b", "h100", {}),
        ("nemotron3_22b", "b200", {}),  # a searched one
        ("llama3_70b", "a100-40gb", {"num_nodes": 24, "seq_length": 32768}),  # with recompute
        ("gpt3_20b", "a100-40gb", {"num_nodes": 24, "seq_length": 32768}),  # with offload
    ],
)
def test_a_plan_that_would_fill_the_gpu_keeps_the_margin(name, gpu, keys):
    kept, spent = saving(name, gpu, **keys), saving(name, gpu, **keys, spare_memory_gib=0)
    assert left_gib(spent) < kept.estimate["spare_memory_gib"] <= left_gib(kept)
    assert kept.ok and "spare-memory" not in codes(kept)


def test_only_a_job_that_saves_has_a_margin_unless_it_asks():
    benchmark = plan_of(**LONG_70B)
    assert "spare_memory_gib" not in benchmark.estimate
    assert left_gib(benchmark) < 9 <= left_gib(plan_of(**LONG_70B, save_every=100, dir="/runs"))
    assert left_gib(plan_of(**LONG_70B, spare_memory_gib=40)) >= 40


def test_another_recipe_that_saves_is_warned_too():
    def stock(saves):
        other = {"job": {"recipe": "", "recipe_lr": None, "variants": ()}, "request": {"mode": "callback"}}
        return plan_of(
            precision="fp8", tp=4, pp=8, vp=5, tp_comm_overlap=True, config={"enable_checkpointing": saves}, **other
        )

    assert 0 < left_gib(stock(True)) < 5
    assert (codes(stock(True)), codes(stock(False))) == ({"spare-memory"}, set())


@pytest.mark.parametrize(
    ("job", "setting", "generous"),
    [
        (dict(name="nemotron3_22b", gpu="h200", pipeline_split="even"), "defer_embedding_wgrad_compute", True),
        (dict(name="gpt3_5b", gpu="b200", num_nodes=16, seq_length=262144), "tp_comm_overlap", True),
        (dict(name="nemotron4_340b", gpu="b200"), "cuda_graphs", True),
        (dict(name="gpt3_5b", gpu="b200", seq_length=8192), "micro_batch_size", 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_memory_is_not_spent_on_a_gain_under_a_percent_unless_asked_for(job, setting, generous):
    def value(plan):
        return (plan.to_dict()["layout"] | plan.settings)[setting]

    lean, spent = saving(**job), saving(**job, spare_memory_gib=0)
    assert left_gib(spent) > lean.estimate["spare_memory_gib"]  # so the margin is not the reason
    assert value(spent) == generous != value(lean)
    assert "1%" in lean.reasons[setting]
    asked = saving(**job, **launch_keys(lean.layout).by_name | {setting: generous})
    assert value(asked) == generous
    assert gain(asked, lean) < 0.01 and extra_gib(asked, lean) > 1


@pytest.mark.parametrize(
    ("job", "setting"),
    [
        (dict(name="nemotron4_340b", gpu="gb200"), "defer_embedding_wgrad_compute"),
        (dict(name="llama31_405b", gpu="h200"), "tp_comm_overlap"),
        (dict(name="llama3_70b", gpu="gb300"), "cuda_graphs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gain_of_a_percent_is_worth_memory(job, setting):
    plan = saving(**job)
    without = saving(**job, **launch_keys(plan.layout).by_name | {setting: False})
    assert gain(plan, without) >= 0.01 and extra_gib(plan, without) > 1


def test_deferral_that_does_not_raise_the_peak_stays():
    plan, without = (saving("gpt3_175b", defer_embedding_wgrad_compute=value) for value in (None, False))
    assert plan.settings["defer_embedding_wgrad_compute"]
    assert 0 < gain(plan, without) < 0.01 and extra_gib(plan, without) == 0


def test_a_pinned_plan_that_eats_into_the_margin_runs_with_a_warning():
    plan = saving(**LONG_70B, **FULLEST)
    assert (plan.ok, codes(plan), plan.settings["wgrad_deferral_limit"]) == (True, {"spare-memory"}, 16)
    assert "140.0 GiB are needed of the 140.4" in message(plan, "spare-memory")
    assert codes(saving(**LONG_70B, **FULLEST, spare_memory_gib=0)) == set()


def test_the_only_layout_that_fits_runs_with_a_warning_and_the_most_margin_there_is():
    job = dict(gpu="a100-40gb", num_nodes=4)
    plan = saving(**job)
    assert (plan.ok, codes(plan)) == (True, {"spare-memory"})
    assert left_gib(saving(**job, spare_memory_gib=0)) < left_gib(plan) < plan.estimate["spare_memory_gib"]


def test_a_recorded_layout_that_eats_into_the_margin_still_resumes():
    keys = dict(REAL_DATA, gpu="a100-40gb", num_nodes=4)
    recorded = plan_of(**keys, spare_memory_gib=0).pins().because(FROM_THE_RECORD)
    job, request = job_and_request(**keys)
    plan = resolve_for_checkpoint(job, Hardware(GPUS["a100-40gb"]), request, recorded, reshardable=False)
    assert (plan.ok, codes(plan), plan.origins["vp"]) == (True, {"spare-memory"}, "record")


def test_the_default_margin_gives_way_to_a_request_that_only_a_fuller_layout_grants():
    job = dict(gpu="a100-40gb", num_nodes=4)
    assert saving(**job).layout.vp == 1
    plan = saving(**job, overlap_p2p_comm=True)
    assert (plan.ok, codes(plan), plan.layout.interleaved) == (True, {"spare-memory"}, True)


def test_a_hybrid_that_does_not_fit_never_replaces_a_ring_that_only_lacks_the_margin():
    keys = dict(seq_length="128k", num_nodes=32, tp=2, pp=4, cp=32, recompute="none", **REAL_DATA)
    hybrid, ring = plan_of("llama3_70b", "h200", **keys), plan_of("llama3_70b", "h200", **keys, cp_algorithm="ring")
    assert hybrid.context.hierarchical and extra_gib(hybrid, ring) > 0
    just_enough = replace(GPUS["h200"], memory_gib=ring.estimate["memory_with_head_room_gib"] + 0.01)
    context = decide_context(ring.job, Hardware(just_enough), ring.layout, Decisions(Request()))
    assert context.algorithm == "ring"


def test_a_margin_that_was_asked_for_is_kept_or_the_job_is_refused():
    pinned = dict(tp=4, pp=4, cp=2, recompute="none")
    refused = saving(**pinned, spare_memory_gib=30)
    assert codes(refused, "error") == {"spare-memory"}
    advice = message(refused, "spare-memory")
    lower = advice.partition("Lower it to ")[2].partition(",")[0]
    layout = dict(pair.split("=") for pair in advice.partition("This would fit: ")[2].rstrip(".").split())
    assert codes(saving(**pinned, spare_memory_gib=lower)) == codes(saving(**layout, spare_memory_gib=30)) == set()
    assert saving(**pinned, spare_memory_gib=30, memory_check=False).ok


def test_a_margin_larger_than_the_gpu_is_refused_for_what_it_is():
    plan = saving(spare_memory_gib=500)
    assert codes(plan) == {"spare-memory"} and not plan.ok
    assert message(plan, "spare-memory").endswith("Lower it to 18, or change the job.")
