import pytest

from nemo_overlap import recipes
from nemo_overlap.recipes import RECIPES
from tests.support.plans import codes, keys_of, message, plan_of, published

pytestmark = pytest.mark.quick

MODELS = [name.removesuffix("_perf") for name in RECIPES]


def test_every_recipe_is_exported():
    assert set(recipes.__all__) == {*RECIPES, "hf_model_perf"}


@pytest.mark.parametrize("row", published("recommended_layouts.csv"), ids=lambda r: "-".join(list(r.values())[:4]))
def test_nvidias_layouts_are_reproduced(row):
    # NVIDIA's Mixtral runs drop tokens, without which their CUDA graphs cannot work.
    keys = keys_of(row) | dict(token_dropping=row["model"].startswith("mixtral") or None)
    plan = plan_of(**keys)
    if (row["model"], row["gpu"]) == ("nemotron3_22b", "h100"):  # the only ones that balanced stages make 10% faster
        balanced, plan = plan, plan_of(**keys, pipeline_split="even")
        assert plan.predicted.step.step_s / balanced.predicted.step.step_s >= 1.1
    columns = {key: key for key in ("tp", "pp", "cp", "vp", "ep", "fsdp", "cuda_graphs", "recompute_layers")} | {
        "micro_batch_size": "mbs",
        "offload_layers": "activation_offload_layers",
        "buffer_registration": "use_user_buffer_registration",
        "keep_fp8_transpose_cache": "keep_fsdp_fp8_transpose_cache",
    }
    assert {key: getattr(plan.layout, key) for key in columns} == {key: int(row[c] or 0) for key, c in columns.items()}
    assert plan.layout.etp == int(row["etp"] or row["tp"])
    assert (plan.ok, plan.origins["tp"]) == (True, "published")
    assert not plan.job.config.use_sharp


def test_without_token_dropping_only_the_graphs_go():
    plan = plan_of("mixtral_8x7b", "b200")
    assert (plan.ok, plan.layout.ep, plan.layout.micro_batch_size, plan.layout.cuda_graphs) == (True, 8, 2, False)
    assert "token_dropping=true" in plan.reasons["cuda_graphs"]


@pytest.mark.parametrize("gpu", ["a100", "h100", "h200", "b200", "gb200", "b300", "gb300"])
def test_every_recipe_runs_at_its_default_size_with_the_same_mathematics(gpu):
    for name in MODELS:
        plan, recipe = plan_of(name, gpu), RECIPES[f"{name}_perf"]
        assert plan.ok, (name, plan.findings)
        assert (plan.job.global_batch_size, plan.job.seq_length) == (recipe.global_batch_size, recipe.seq_length)


@pytest.mark.parametrize(
    ("job", "origin", "like"),
    [
        (dict(gpu="h200"), "derived", "h100"),
        (dict(gpu="b300"), "derived", "b200"),
        (dict(num_nodes=16), "derived", "h100"),
        (dict(num_nodes=11), "estimated", None),
        (dict(seq_length="32k"), "estimated", None),
    ],
)
def test_other_jobs_are_labelled_by_origin(job, origin, like):
    plan = plan_of(**job)
    assert (plan.ok, plan.origins["tp"]) == (True, origin)
    assert like is None or str(plan.layout).split()[:4] == str(plan_of(gpu=like).layout).split()[:4]


def test_pins_stay_and_the_search_completes_them():
    plan = plan_of(gpu="b200", tp=8, micro_batch_size=2)
    assert (plan.ok, plan.layout.tp, plan.layout.micro_batch_size) == (True, 8, 2)
    assert (plan.origins["tp"], plan.origins["pp"]) == ("user", "estimated")


def test_a_pin_that_agrees_with_the_variant_keeps_it():
    assert plan_of(gpu="b200", tp=2).layout == plan_of(gpu="b200").layout


def test_a_variants_extras_give_way_to_the_users():
    layout = plan_of(gpu="b200", recompute="full").layout
    assert (layout.tp, layout.recompute_layers, layout.cuda_graphs) == (2, 4, False)


def test_a_published_run_that_cannot_fit_as_stated_gets_the_least_that_helps():
    keys = dict(gpu="gb200", precision="fp8", global_batch_size=256, micro_batch_size=2)
    layout = plan_of(**keys).layout
    saver = "offload_layers" if layout.offload_layers else "recompute_layers"
    assert layout.fsdp
    assert "memory-tight" not in codes(plan_of(**keys))
    assert "memory-tight" in codes(plan_of(**keys, fsdp=True, tp=1, cp=1, **{saver: getattr(layout, saver) - 1}))


def test_a_pinned_vp_is_told_the_node_counts_that_its_pp_needs():
    assert "Node counts that work: 5, 10." in message(plan_of(vp=16, pipeline_split="even"), "no-layout")
