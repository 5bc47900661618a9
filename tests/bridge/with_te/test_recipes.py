"""A plan's values are what Bridge holds once it has finalised the config. The fields are named here, not looked up."""

import os

import pytest
import torch
from megatron.bridge.training import initialize

from nemo_overlap.bridge.job import describe_words
from nemo_overlap.bridge.recipe_config import config_for
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.recipes import RECIPES

FP8_RECIPES = {"fp8": "delayed", "fp8_current": "tensorwise", "fp8_block": "blockwise", "mxfp8": "mxfp8"}


def plan_for(recipe, gpu, *words):
    job, request = describe_words([recipe, f"gpu={gpu}", *words], Pins())
    return resolve(job, Hardware(GPUS[gpu]), request)


def held_by(config):
    model, ddp = config.model, config.ddp
    settings = {
        **{name: getattr(model, name) for name in ("tp_comm_overlap", "tp_comm_overlap_cfg", "overlap_p2p_comm")},
        **{name: getattr(model, name) for name in ("batch_p2p_comm", "overlap_p2p_comm_warmup_flush")},
        **{name: getattr(model, name) for name in ("defer_embedding_wgrad_compute", "wgrad_deferral_limit")},
        **{name: getattr(ddp, name) for name in ("overlap_grad_reduce", "overlap_param_gather", "bucket_size")},
        "tp_comm_bootstrap_backend": model.tp_comm_bootstrap_backend,
        "align_param_gather": ddp.align_param_gather,
        "overlap_param_gather_with_optimizer_step": config.optimizer.overlap_param_gather_with_optimizer_step,
        "ep_overlap": model.overlap_moe_expert_parallel_comm,
    }
    layout = {
        "tp": model.tensor_model_parallel_size,
        "pp": model.pipeline_model_parallel_size,
        "vp": model.virtual_pipeline_model_parallel_size or 1,
        "cp": model.context_parallel_size,
        "ep": model.expert_model_parallel_size,
        "etp": model.expert_tensor_parallel_size,
        "dp": config.data_parallel_size,
        "sequence_parallel": model.sequence_parallel,
        "micro_batch_size": config.train.micro_batch_size,
        "fsdp": ddp.use_megatron_fsdp,
        "cuda_graphs": model.cuda_graph_impl != "none",
        "recompute": model.recompute_granularity or "none",
        "recompute_layers": model.recompute_num_layers or 0,
        "offload_layers": model.cpu_offloading_num_layers if model.cpu_offloading else 0,
        "optimizer_instances": ddp.num_distributed_optimizer_instances,
        "buffer_registration": ddp.nccl_ub,
    }
    return settings, layout


def assert_bridge_holds(plan, config):
    settings, layout = held_by(config)
    assert settings == plan.settings
    assert layout == {name: getattr(plan.layout, name) for name in layout}
    assert config.optimizer.overlap_param_gather == plan.overlap.overlap_param_gather
    assert config.ddp.grad_reduce_in_fp32 == plan.job.grad_reduce_in_fp32
    if plan.layout.fsdp:
        assert (config.ddp.megatron_fsdp_main_grads_dtype == torch.float32) == plan.job.grad_reduce_in_fp32
    assert config.train.global_batch_size == plan.job.global_batch_size
    assert (config.model.fp8 and config.model.fp8_recipe) == FP8_RECIPES.get(plan.job.precision)
    assert bool(config.model.fp4) == (plan.job.precision == "nvfp4")
    stated = {name: value for name, value in plan.companions.items() if value is not None}  # None is the default
    for piece in (config.model, config.ddp, config.optimizer):
        held = {name: getattr(piece, name) for name in stated if hasattr(piece, name)}
        assert held == {name: stated[name] for name in held}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_on_every_gpu(recipe, finalise):
    plans = [plan for gpu in GPUS if (plan := plan_for(recipe, gpu)).ok]
    assert {"h100", "b200", "gb200"} <= {plan.gpu for plan in plans}
    for plan in plans:
        print(plan)
        assert_bridge_holds(plan, finalise(config_for(plan, RunOptions()), plan))


@pytest.mark.parametrize(
    "job",
    [
        *(f"llama3_70b_perf b200 precision={each}" for each in ("fp16", "fp8", "fp8_current", "mxfp8", "nvfp4")),
        *(f"llama3_70b_perf h100 precision={each}" for each in ("fp8", "fp8_block")),
        "llama3_70b_perf h100 pipeline_split=auto overlap_p2p_comm_warmup_flush=True",
        "llama3_70b_perf h100 recompute=selective recompute_modules=mlp",
        "llama3_8b_perf h100 num_nodes=4 optimizer_instances=2",
        "llama3_70b_perf b200 precision=fp8 fsdp=True grad_reduce_in_fp32=True",
        "llama31_405b_perf h100 precision=fp8",
        "mixtral_8x7b_perf h100 ep_overlap=True",
    ],
)
def test_levers_and_precisions(job, finalise):
    plan = plan_for(*job.split())
    assert plan.ok, plan.findings
    assert_bridge_holds(plan, finalise(config_for(plan, RunOptions()), plan))


def test_bridge_leaves_the_flight_recorder_as_torch_has_it(monkeypatch):
    """With its extra dump, a rank can hang as it fails. Status also reads the collectives that have ended."""
    plan = plan_for("llama3_70b_perf", "h100")
    monkeypatch.setattr(os, "environ", os.environ | plan.env)
    with pytest.warns(UserWarning, match="already set"):
        initialize._setup_flight_recorder_env(config_for(plan, RunOptions()).dist)
    assert os.environ["TORCH_NCCL_EXTRA_DUMP_ON_EXEC"] == os.environ["TORCH_INCLUDE_ONLY_ACTIVE"] == "0"
