"""One job at full size for each model family, precision and kind of layout. `make sweep` runs them all."""

import nemo_run as run
import pytest
from nemo.collections import llm

from benchmarks.sweep import REAL_DATA, WORST_BOUND
from nemo_overlap import recipes, with_overlap
from tests.support import sabotage
from tests.support.plans import codes

pytestmark = pytest.mark.ranks

JOBS = {
    "TP, PP, CP and deferral": ("llama3_70b", "h100", {}),
    "tied embeddings in a pipeline, FP8": ("gpt3_175b", "b200", dict(precision="fp8", global_batch_size=128)),
    "dropout, FP8 weights": ("gpt3_5b", "h100", dict(precision="fp8")),
    "experts in a pipeline": ("mixtral_8x7b", "h100", {}),
    "experts, MXFP8, CUDA graphs": (
        "mixtral_8x7b",
        "b200",
        dict(precision="mxfp8", token_dropping=True, cuda_graphs=True),
    ),
    "deferral without interleaving": (
        "nemotron3_8b",
        "h100",
        dict(pp=2, vp=1, defer_embedding_wgrad_compute=True, wgrad_deferral_limit=3),
    ),
    "TP in fp16": ("nemotron3_8b", "a100", dict(precision="fp16")),
    "recompute, Ulysses": ("llama31_8b", "h100", dict(cp=2, cp_algorithm="ulysses", recompute_layers=8)),
    "hybrid CP, offload": ("llama31_8b", "h100", dict(cp=4, cp_algorithm="hybrid", offload_layers=8)),
    "our own attention": ("llama3_8b", "h100", dict(cp=4, cp_algorithm="double_ring")),
}
# Each job, and what its first and its last rank must show.
LEVERS = {
    "balanced stages, overlap in the flush": (
        ("nemotron3_22b", "h100", dict(precision="fp8_current", overlap_p2p_comm_warmup_flush=True)),
        lambda first, last: first.layers > last.layers and last.blocking_exchanges == 1 and last.formats == ["fp8"],
    ),
    "expert overlap with one expert on a rank": (
        ("mixtral_8x7b", "b200", dict(ep_overlap=True, precision="fp8")),
        lambda rank: rank.paired_passes and rank.expert_kernels == ["moe_permute_fusion", "moe_router_fusion"],
    ),
    "expert overlap in a pipeline, whose last stage still overlaps its reductions": (
        ("mixtral_8x7b", "h100", dict(ep_overlap=True, pp=4, vp=2, ep=8)),
        lambda _, last: last.paired_passes and any(c.overlapped for c in last.collectives if c.op == "reduce_scatter"),
    ),
    "grouped experts, selective recompute, block scaling": (
        ("mixtral_8x7b", "b300", dict(ep=4, pp=1, recompute_modules="layernorm+moe_act", precision="fp8_block")),
        lambda rank: (
            (rank.recomputed, len(rank.expert_kernels), rank.formats) == (["layernorm", "moe_act"], 3, ["fp8_block"])
        ),
    ),
    "NVFP4, optimizer instances": (
        ("llama3_8b", "gb200", dict(precision="nvfp4", tp=2, optimizer_instances=2)),
        lambda rank: (rank.formats, rank.optimizer_instances) == (["nvfp4"], 2),
    ),
}
FSDP_JOBS = {
    "bf16, recompute": ("llama3_70b", "gb200", {}),
    "FP8, registered buffers": ("llama3_8b", "h100", dict(precision="fp8")),
    "MXFP8, TP": ("nemotron4_15b", "b200", dict(precision="mxfp8", fsdp=True, tp=2)),
    "offload, dropout": ("gpt3_20b", "h100", dict(fsdp=True, tp=1, micro_batch_size=4, offload_layers=20)),
}


def assert_passes(result):
    assert result.ok, result.findings
    assert sum(stage.layers for stage in result.stages) == result.plan.job.model.layers
    assert [rank.stage for rank in result.ranks] == sorted({0, result.plan.layout.pp - 1})
    for rank in result.ranks:
        assert rank.weights_updated
        assert rank.estimated_memory_gib == pytest.approx(rank.peak_memory_gib, rel=WORST_BOUND)


@pytest.mark.parametrize(("name", "gpu", "keys"), JOBS.values(), ids=JOBS)
def test_a_real_run_trains_validates_and_saves(preflight, name, gpu, keys):
    result = preflight(getattr(recipes, f"{name}_perf")(gpu=gpu, **REAL_DATA, **keys))
    assert_passes(result)
    assert all(rank.validated and rank.saved for rank in result.ranks)


@pytest.mark.parametrize(("job", "shows"), LEVERS.values(), ids=LEVERS)
def test_each_lever_is_seen_at_work(preflight, job, shows):
    name, gpu, keys = job
    result = preflight(getattr(recipes, f"{name}_perf")(gpu=gpu, **REAL_DATA, **keys))
    assert_passes(result)
    assert shows(*result.ranks) and "plan-changed" not in codes(result)


@pytest.mark.parametrize(("name", "gpu", "keys"), FSDP_JOBS.values(), ids=FSDP_JOBS)
def test_fsdp_trains_validates_and_ends(preflight, name, gpu, keys):
    recipe = getattr(recipes, f"{name}_perf")(gpu=gpu, **keys)
    recipe.trainer.limit_val_batches = 32
    result = preflight(recipe)
    assert_passes(result)
    [rank] = result.ranks
    assert (result.plan.layout.fsdp, rank.validated) == (True, True)
    assert {each.overlapped for each in rank.collectives if (each.kind, each.op) == ("dp", "reduce_scatter")} == {None}


def test_validation_under_cuda_graphs_has_this_steps_weights(preflight):
    result = preflight(recipes.llama3_8b_perf(gpu="b200", cuda_graphs=True, **REAL_DATA), (sabotage.CountGathers,))
    assert result.plan.layout.cuda_graphs
    assert_passes(result)


def test_groups_that_cuda_graphs_have_captured_are_not_destroyed(preflight):
    def hybrid(cuda_graphs):
        recipe = recipes.llama3_8b_perf(gpu="b200", cp=4, cp_algorithm="hybrid", cuda_graphs=cuda_graphs)
        return preflight(recipe, (sabotage.KeepsGroups,))

    assert (hybrid(cuda_graphs=True).ok, hybrid(cuda_graphs=False).ok) == (True, False)


def test_a_stock_recipe_runs_as_it_is(preflight):
    result = preflight(llm.llama3_8b.pretrain_recipe(), gpu="h100")
    assert_passes(result)
    assert result.ranks[0].saved


def test_nemos_gpt3_is_refused_until_with_overlap_mends_it(preflight):
    recipe = llm.llama3_8b.pretrain_recipe()
    recipe.model = run.Config(llm.GPTModel, config=run.Config(llm.GPTConfig5B))
    recipe.data.seq_length = 2048
    assert codes(preflight(recipe, gpu="h100")) == {"full-layer-spec"}
    assert_passes(preflight(with_overlap(recipe), gpu="h100"))
    assert recipe.model.config.bias_dropout_fusion

    recipe.model.config.use_transformer_engine_full_layer_spec = True
    insisting = preflight(recipe, gpu="h100")
    assert (insisting.ok, codes(insisting)) == (True, {"full-layer-spec", "faster-layout"})


def test_with_overlap_mends_fsdp(preflight):
    recipe = with_overlap(llm.llama3_8b.pretrain_recipe())
    strategy = recipe.trainer.strategy
    strategy.fsdp, strategy.save_ckpt_format, strategy.ddp.use_megatron_fsdp = "megatron", "fsdp_dtensor", True
    strategy.ddp.data_parallel_sharding_strategy = "optim_grads_params"
    recipe.model.config.init_model_with_meta_device = True
    assert codes(preflight(recipe, gpu="h100"), "error") == {"fsdp-checkpoint"}

    recipe.log.ckpt, recipe.trainer.enable_checkpointing = None, False
    result = preflight(recipe, gpu="h100")
    assert_passes(result)
    assert codes(result) == {"fsdp-averaging", "fsdp-companions"}


def test_a_fine_tuning_recipe_runs_without_its_checkpoint_or_its_data(preflight):
    recipe = llm.llama3_8b.finetune_recipe(peft_scheme="lora")
    recipe.model.config.vocab_size = 128_256
    result = preflight(recipe, gpu="h100")
    assert result.ok, result.findings
    assert result.ranks[0].estimated_memory_gib == pytest.approx(result.ranks[0].peak_memory_gib, rel=0.06)
