"""The emulator judges the check: what is refused does fail, and what the refusal proposes does run."""

import fiddle as fdl
import pytest
from nemo.collections import llm
from nemo.collections.llm.recipes.precision.mixed_precision import bf16_with_fp8_mixed, fp16_mixed

from benchmarks.agreement import draw, judge
from benchmarks.shapes import deepseek
from benchmarks.sweep import WORST_BOUND
from nemo_overlap import JobError, check, recipes, with_overlap
from tests.support.lenient import LenientWorker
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


def mixtral(pp=1, **keys):
    layout = dict(tp=1, cp=1, ep=8, pp=pp, vp=1, cuda_graphs=False, num_nodes=2)
    return edited(recipes.mixtral_8x7b_perf(gpu=GPU, global_batch_size=32, **layout | keys), num_layers=2)


def latent_in_fp8(scaling="delayed", shared=None, **changes):
    recipe = deepseek(layers=4, moe_shared_expert_intermediate_size=shared, moe_shared_expert_overlap=False, **changes)
    recipe.trainer.plugins = bf16_with_fp8_mixed()
    recipe.trainer.plugins.fp8_recipe = scaling
    return recipe


def optimizing(recipe, **fields):
    fdl.assign(recipe.optim.config, **fields)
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
    "instances": (
        lambda: edited(stock(), num_distributed_optimizer_instances=3),
        "optimizer-instances",
        "1, 2, 4, 8",
        "shard factor",
    ),
    "offload with experts": (
        lambda: edited(mixtral(offload_layers=1), moe_router_fusion=False),
        "offload-conflict",
        "recompute_layers",
        "tensor_tag",
    ),
    "delayed scaling in two chunks": (
        lambda: recomputing(ours(precision="fp8", **ONE_ROW | dict(pp=2, vp=2)), "selective", modules=["layernorm"]),
        "recompute-fields",
        "delayed scaling",
        "Delayed scaling",
    ),
    "delayed scaling in grouped experts": (
        lambda: recomputing(mixtral(precision="fp8", ep=2), "selective", modules=["moe_act"]),
        "recompute-fields",
        "delayed scaling",
        "save_original_input",
    ),
    "delayed scaling in latent attention": (
        lambda: latent_in_fp8(modules=["layernorm"]),
        "recompute-fields",
        "delayed scaling",
        "save_original_input",
    ),
    "delayed scaling in shared experts": (
        lambda: latent_in_fp8(shared=2816),
        "shared-expert-scaling",
        "fp8_current",
        "save_original_input",
    ),
    "precision-aware in fp16": (
        lambda: optimizing(ours(precision="fp16", **ONE_ROW), use_precision_aware_optimizer=True),
        "precision-aware-conflict",
        "these are fp16",
        "decoupled_grad",
    ),
    "precision-aware alone": (
        lambda: optimizing(ours(**ONE_ROW), use_precision_aware_optimizer=True, use_distributed_optimizer=False),
        "precision-aware-conflict",
        "distributed optimizer",
        "only supported with distributed optimizer",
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
    "no distributed optimizer": lambda: optimizing(ours(**ONE_ROW), use_distributed_optimizer=False),
    "precision-aware in fp16": lambda: optimizing(
        ours(precision="fp16", grad_reduce_in_fp32=True, **ONE_ROW), use_precision_aware_optimizer=True
    ),
    "current scaling in grouped experts": lambda: mixtral(precision="fp8_current", ep=2, recompute_modules="moe_act"),
    "current scaling in shared experts": lambda: latent_in_fp8("tensorwise", shared=2816, modules=["layernorm"]),
    "recomputed shared experts in FP8": lambda: latent_in_fp8(shared=2816, modules=["shared_experts"]),
    "experts that have no replicas": lambda: mixtral(pp=2),
    "offload with experts": lambda: edited(mixtral(offload_layers=1), moe_aux_loss_coeff=0.0),
    "two instances": lambda: edited(stock(), num_distributed_optimizer_instances=2),
    "chunks": lambda: in_stages("E(t|)*2t*2|L", vp=2),
}


@pytest.fixture(scope="module")
def lenient_worker():
    with LenientWorker() as started:
        yield started


@pytest.mark.xdist_group("lenient")
@pytest.mark.parametrize(("job", "code", "we_say", "it_says"), REFUSED.values(), ids=REFUSED)
def test_what_the_check_refuses_does_fail(lenient_worker, job, code, we_say, it_says):
    recipe = job()
    refused = check(recipe, GPU)
    assert codes(refused, "error") - {"no-layout"} == {code}
    assert we_say in message(refused, code)

    forced = lenient_worker.force(recipe, GPU)
    assert forced.plan.ok
    assert it_says in " ".join(finding.message for finding in forced.findings if finding.level == "error")


@pytest.mark.xdist_group("lenient")
def test_drawn_jobs_get_the_emulators_verdict(lenient_worker):
    judged = {seed: judge(draw(seed), lenient_worker) for seed in range(16)}
    assert {seed: each for seed, each in judged.items() if each.disagrees} == {}
    assert {"accepted, and steps", "refused, and fails"} <= {each.outcome for each in judged.values()}


@pytest.mark.parametrize("job", ACCEPTED.values(), ids=ACCEPTED)
def test_its_nearest_neighbour_runs(preflight, job):
    result = preflight(job(), gpu=GPU)
    assert result.ok, result.findings


def test_no_recipe_restores_weights_under_fsdp():
    recipe = llm.qwen25_7b.finetune_recipe(peft_scheme=None)
    recipe.trainer.strategy.fsdp, recipe.trainer.enable_checkpointing, recipe.log.ckpt = "megatron", False, None
    assert "cannot load" in message(check(recipe, GPU), "fsdp-checkpoint")


def test_an_unknown_module_is_refused():
    with pytest.raises(JobError, match="Did you mean layernorm"):
        check(recomputing(stock(), "selective", modules=["layer_norm"]), GPU)


def test_fp16_needs_our_callback():
    recipe = stock()
    recipe.trainer.plugins = fp16_mixed()
    assert "fp16-loss-scale" in codes(check(recipe, GPU), "error")
    assert check(with_overlap(recipe), GPU).ok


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
