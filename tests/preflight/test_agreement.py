"""The emulator judges the check: what is refused does fail, and what the refusal proposes does run."""

import pytest
from nemo.collections import llm

from benchmarks.sweep import WORST_BOUND
from nemo_overlap import check, recipes, with_overlap
from nemo_overlap.plan.findings import Finding
from nemo_overlap.preflighting import worker
from nemo_overlap.preflighting.submit import submit
from tests.support import lenient
from tests.support.plans import codes, message

pytestmark = pytest.mark.ranks

GPU = "b200"


def stock(**keys):
    recipe = llm.llama3_8b.pretrain_recipe(**keys)
    recipe.model.config.num_layers = 4
    recipe.trainer.strategy.context_parallel_size = 1
    recipe.data.global_batch_size = 16
    return recipe


def ours(**keys):
    recipe = recipes.llama3_8b_perf(gpu=GPU, global_batch_size=16, fsdp=False, cuda_graphs=False, **keys)
    recipe.model.config.num_layers = 4
    return recipe


def edited(recipe, **fields):
    """Sets each field on the strategy if it is a parallel one, and otherwise on the model's config."""
    for name, value in fields.items():
        parallel = any(word in name for word in ("parallel", "pipeline", "instances"))
        setattr(recipe.trainer.strategy if parallel else recipe.model.config, name, value)
    return recipe


def in_stages(layout, vp=None, **fields):
    sizes = dict(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=vp)
    return with_overlap(edited(stock(), pipeline_model_parallel_layout=layout, **sizes, **fields))


def windowed(tp, cp, **fields):
    sizes = dict(tensor_model_parallel_size=tp, context_parallel_size=cp, sequence_parallel=tp > 1)
    return edited(stock(num_nodes=2), window_size=[4096, 0], **sizes, **fields)


def recomputing(recipe, granularity, **fields):
    fields = {f"recompute_{name}": value for name, value in fields.items()}
    return edited(recipe, recompute_granularity=granularity, **fields)


ONE_ROW = dict(micro_batch_size=1, tp=1, cp=1, pp=1)
# The job, our code, words of ours, and words of the failure.
REFUSED = {
    "FP8 rows": (lambda: ours(precision="fp8", seq_length=4092, **ONE_ROW), "fp8-shape", "= 4092", "divisible by 8"),
    "FP8 rows, split by TP": (
        lambda: ours(precision="fp8", seq_length=4088, **ONE_ROW | dict(tp=2)),
        "fp8-shape",
        "multiple of 32",
        "divisible by 8",
    ),
    "FP8 width": (
        lambda: edited(ours(precision="fp8", **ONE_ROW | dict(tp=2)), ffn_hidden_size=14352),
        "fp8-shape",
        "it is 7176",
        "divisible by 16",
    ),
    "MXFP8 rows": (
        lambda: ours(precision="mxfp8", seq_length=4080, **ONE_ROW),
        "fp8-shape",
        "divide by 32",
        "blocks of 32",
    ),
    "window in a ring": (lambda: windowed(2, 8), "cp-attention", "'all_gather'", "sliding window"),
    "uniform": (
        lambda: recomputing(stock(), "full", method="uniform", num_layers=3),
        "recompute-unit",
        "1, 2, 4",
        "IndexError",
    ),
    "uniform, ours": (
        lambda: recomputing(ours(**ONE_ROW), "full", method="uniform", num_layers=3),
        "recompute-unit",
        "1, 2, 4",
        "IndexError",
    ),
    "no method": (
        lambda: recomputing(stock(), "full", num_layers=1),
        "recompute-fields",
        "needs a method",
        "recompute_method",
    ),
    "selective count": (
        lambda: recomputing(stock(), "selective", num_layers=2),
        "recompute-fields",
        "=None",
        "must be None",
    ),
    "unknown module": (
        lambda: recomputing(stock(), "selective", modules=["layer_norm"]),
        "recompute-fields",
        "layernorm",
        "Invalid choices",
    ),
    "instances": (
        lambda: edited(stock(), num_distributed_optimizer_instances=3),
        "optimizer-instances",
        "1, 2, 4, 8",
        "shard factor",
    ),
    "too many chunks": (lambda: in_stages("Et|t|tt|L"), "pipeline-layout", "vp=2", "= 2 layers"),
    "too few layers": (lambda: in_stages("Et|ttL"), "pipeline-layout", "has 3 layers", "decoder layers"),
    "two splits": (
        lambda: in_stages(None, num_layers_in_last_pipeline_stage=1, account_for_embedding_in_pipeline_split=True),
        "pipeline-layout",
        "one way",
        "num_layers_in_last_pipeline_stage cannot",
    ),
}
ACCEPTED = {
    "FP8 rows": lambda: ours(precision="fp8", seq_length=4092, **ONE_ROW | dict(micro_batch_size=2)),
    "window, gathered": lambda: windowed(2, 8, cp_comm_type="all_gather"),
    "window, all-to-all": lambda: windowed(2, 4, cp_comm_type="a2a"),
    "uniform, ours": lambda: recomputing(ours(**ONE_ROW), "full", method="uniform", num_layers=2),
    "modules": lambda: recomputing(stock(), "selective", modules=["layernorm", "mlp"]),
    "chunks": lambda: in_stages("E(t|)*2t*2|L", vp=2),
}


@pytest.fixture(scope="module")
def lenient_worker():
    with pytest.MonkeyPatch.context() as patch:
        start = worker._START.replace(
            "; from nemo", "; from tests.support import lenient; lenient.install(); from nemo"
        )
        patch.setattr(worker, "_START", start)
        started = worker.Worker()
    with started:
        yield started


@pytest.mark.xdist_group("lenient")
@pytest.mark.parametrize(("job", "code", "we_say", "it_says"), REFUSED.values(), ids=REFUSED)
def test_what_the_check_refuses_does_fail(lenient_worker, monkeypatch, job, code, we_say, it_says):
    recipe = job()
    refused = check(recipe, GPU)
    assert codes(refused, "error") - {"no-layout"} == {code}
    assert we_say in message(refused, code)

    monkeypatch.setattr(Finding, "__init__", lenient.as_a_note)
    forced = lenient_worker.run(submit(recipe, GPU, {}))
    assert forced.plan.ok
    assert it_says in " ".join(finding.message for finding in forced.findings if finding.level == "error")


@pytest.mark.parametrize("job", ACCEPTED.values(), ids=ACCEPTED)
def test_its_nearest_neighbour_runs(preflight, job):
    result = preflight(job(), gpu=GPU)
    assert result.ok, result.findings


def test_no_recipe_restores_weights_under_fsdp():
    recipe = llm.qwen25_7b.finetune_recipe(peft_scheme=None)
    recipe.trainer.strategy.fsdp, recipe.trainer.enable_checkpointing, recipe.log.ckpt = "megatron", False, None
    assert "cannot load" in message(check(recipe, GPU), "fsdp-checkpoint")


def test_a_layout_that_nemo_would_overwrite_is_refused():
    recipe = stock()
    recipe.model.config.pipeline_model_parallel_layout = "Ett|ttL"
    assert "Set it in trainer.strategy" in message(check(recipe, GPU), "pipeline-layout")


def test_each_instance_of_the_optimizer_holds_all_of_its_state(preflight):
    [one], [four] = (
        preflight(edited(stock(), num_distributed_optimizer_instances=count), gpu=GPU).ranks for count in (1, 4)
    )
    added_gib = four.peak_memory_gib - one.peak_memory_gib
    assert added_gib > 5
    assert four.estimated_memory_gib - one.estimated_memory_gib == pytest.approx(added_gib, rel=WORST_BOUND)


def test_what_megatron_would_refuse_had_nemo_told_it_of_fp8_is_warned_of(preflight):
    result = preflight(recomputing(ours(precision="fp8", **ONE_ROW), "selective", modules=["layernorm"]))
    assert result.ok
    assert "delayed scaling" in message(result, "recompute-fields")
