from dataclasses import replace
from itertools import product

import pytest

from benchmarks.published import usual_overlaps
from nemo_overlap.plan.estimate.memory import estimate_memory, fits
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.records.hardware import CPU, GPUS, Hardware, identify
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.rules.layout_validity import is_valid
from nemo_overlap.recipes import RECIPES
from tests.support.plans import fitted_to_memory, layout_of, ranked

pytestmark = pytest.mark.quick

H100, GB200 = GPUS["h100"], GPUS["gb200"]


def job_of(name, gpus, **changes):
    recipe = RECIPES[f"{name}_perf"]
    batch = recipe.global_batch_size * gpus // recipe.gpus
    return replace(Job(recipe.model, gpus // 8, 8, batch, recipe.seq_length), **changes)


def has_room(job, gpu, layout):
    return fits(estimate_memory(job, gpu, layout, usual_overlaps(job, gpu, layout)), gpu)


LLAMA = job_of("llama3_70b", 64)


@pytest.mark.parametrize(
    ("job", "gpu"),
    [
        (job_of("llama3_70b", 96), H100),
        (job_of("llama31_405b", 576, precision="fp8"), H100),
        (job_of("gpt3_20b", 24, te_layers=False), GPUS["a100"]),
        (job_of("mixtral_8x7b", 16), H100),
        (job_of("nemotron4_340b", 64, num_nodes=16, gpus_per_node=4), GB200),
    ],
)
def test_layouts_are_valid_fit_and_come_best_first_with_or_without_top(job, gpu):
    layouts = ranked(job, gpu, {})
    overlaps = (expected_overlaps(job, Hardware(gpu), Request(), layout, fitted=True).overlaps for layout in layouts)
    times = [estimate_step(job, gpu, *pair).step_s for pair in zip(layouts, overlaps, strict=True)]
    assert len(set(layouts)) == len(layouts) > 10
    assert times == sorted(times)
    assert all(is_valid(job, layout) and has_room(job, gpu, layout) for layout in layouts)
    assert not any(layout.cuda_graphs or layout.buffer_registration for layout in layouts)
    for top in (0, 1, 10):
        assert ranked(job, gpu, {}, top) == layouts[:top]


def test_nothing_that_brute_force_finds_is_missing():
    job, names = job_of("llama3_70b", 40), ("tp", "pp", "vp", "cp", "fsdp")
    every = product(range(1, 9), (1, 2, 4, 5, 8, 10, 20, 40), range(1, 41), (1, 2, 4, 8), (False, True))
    layouts = (layout_of(job, dict(zip(names, sizes, strict=True))) for sizes in every)
    fitted = (fitted_to_memory(job, H100, layout, {}) for layout in layouts if is_valid(job, layout))
    expected = {layout for layout in fitted if has_room(job, H100, layout)}
    assert len(expected) > 20
    assert expected <= set(ranked(job, H100, {"micro_batch_size": 1}))


@pytest.mark.parametrize(
    "pins",
    [
        {"tp": 8},
        {"pp": 4, "vp": 5},
        {"fsdp": True},
        {"micro_batch_size": 16},
        {"cuda_graphs": True},
        {"recompute": "none"},
        {"recompute": "selective"},
        {"recompute": "full"},
        {"recompute_layers": 3},
        {"offload_layers": 7},
        {"sequence_parallel": False},
    ],
    ids=str,
)
def test_pins_stay(pins):
    layouts = ranked(LLAMA, H100, pins, top=5)
    assert layouts
    assert all(getattr(layout, name) == value for layout in layouts for name, value in pins.items())


@pytest.mark.parametrize(("job", "pins"), [(LLAMA, {"tp": 3}), (LLAMA, {"ep": 2}), (job_of("llama31_405b", 8), {})])
def test_nothing_is_offered_where_nothing_works(job, pins):
    assert ranked(job, H100, pins) == []


def test_experts_get_fsdp_only_when_it_is_pinned():
    job = job_of("mixtral_8x7b", 16)
    assert not any(layout.fsdp for layout in ranked(job, GPUS["b200"], {"pp": 1, "cp": 1}))
    assert ranked(job, GPUS["b200"], {"fsdp": True, "cp": 1}, top=1)[0].fsdp


def test_the_embedding_and_the_loss_may_fill_out_the_stages():
    (layout,) = ranked(job_of("llama31_405b", 1024), H100, {"pp": 8}, top=1)
    assert layout.embedding_as_layer and layout.loss_as_layer


def test_uneven_end_stages_allow_other_pipelines():
    job = job_of("llama3_70b", 48)
    assert ranked(job, H100, {"pp": 3, "pipeline_split": "even"}, top=1) == []
    assert ranked(job, H100, {"pp": 3, "first_stage_layers": 26}, top=1)


def test_a_gpu_without_rates_is_searched_with_its_own_memory():
    small, large = (identify("NVIDIA X1", (9, 0), gib * 1024) for gib in (48, 400))
    (in_small,), (in_large,) = ranked(LLAMA, small, {}, top=1), ranked(LLAMA, large, {}, top=1)
    assert has_room(LLAMA, small, in_small)
    assert not has_room(LLAMA, small, in_large)


def test_a_rehearsal_has_a_layout():
    model = Model(layers=4, hidden=128, heads=4, kv_heads=4, ffn=512, vocab=1024, head_dim=32)
    assert ranked(Job(model, 1, 4, 8, 64, "fp32"), CPU, {"tp": 2}, top=1)[0].tp == 2


def test_a_layout_that_fits_or_never_will_is_left_alone():
    for layout in (layout_of(LLAMA, {"tp": 4, "pp": 4, "cp": 2}), layout_of(LLAMA, {})):
        assert fitted_to_memory(LLAMA, H100, layout, {}) is layout


@pytest.mark.parametrize(
    ("gpu", "pins", "saver"),
    [
        (GB200, {}, "offload_layers"),
        (GPUS["b200"], {}, "recompute_layers"),
        (GB200, {"offload_layers": 0}, "recompute_layers"),
        (GPUS["b200"], {"recompute": "none"}, "offload_layers"),
    ],
)
def test_the_fewest_layers_of_the_faster_free_saver_are_added(gpu, pins, saver):
    job = replace(LLAMA, precision="fp8")
    fitted = fitted_to_memory(job, gpu, layout_of(job, {"fsdp": True, "micro_batch_size": 2}), pins)
    assert is_valid(job, fitted) and has_room(job, gpu, fitted)
    assert not has_room(job, gpu, replace(fitted, **{saver: getattr(fitted, saver) - 1}))


def test_pins_and_cuda_graphs_rule_savers_out():
    layout = layout_of(LLAMA, {"tp": 2, "pp": 4})
    assert fitted_to_memory(LLAMA, H100, layout, {}).recompute_layers > 0
    assert fitted_to_memory(LLAMA, H100, layout, {"recompute": "none"}) == layout
    graphed = replace(layout, cuda_graphs=True)
    assert fitted_to_memory(LLAMA, H100, graphed, {}) == graphed


def test_no_more_is_offloaded_than_a_host_holds():
    job = replace(LLAMA, global_batch_size=256)
    layout = layout_of(job, {"fsdp": True, "micro_batch_size": 4})
    assert has_room(job, GB200, replace(layout, offload_layers=79))
    assert fitted_to_memory(job, GB200, layout, {"recompute": "none"}) == layout
