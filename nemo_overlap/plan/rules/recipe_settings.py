"""The other settings of our recipes: those that a layout depends on, and the speed settings of NVIDIA's runs."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.setting import Setting, T
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.decisions import Decisions

_FSDP_NEEDS: dict[Setting[Any], Any] = {
    RecipeSettings.use_megatron_fsdp: True,
    RecipeSettings.save_ckpt_format: "fsdp_dtensor",
    RecipeSettings.init_model_with_meta_device: True,
    RecipeSettings.data_parallel_sharding_strategy: "optim_grads_params",
    RecipeSettings.gradient_accumulation_fusion: False,
}


def needed_by(keys: Pins) -> Iterator[tuple[Setting[Any], Any]]:
    """Yields what layout keys need of a recipe that is not ours."""
    if keys[Layout.cuda_graphs]:
        yield RecipeSettings.use_te_rng_tracker, True
    if keys[Layout.fsdp]:
        yield from _FSDP_NEEDS.items()
        yield RecipeSettings.average_in_collective, False
        yield RecipeSettings.use_precision_aware_optimizer, False


def groups_experts(job: Job, layout: Layout) -> bool:
    """Tells whether a rank's experts share their GEMMs: as the config says, or as the plan will choose."""
    if job.config.moe_grouped_gemm is not None or not job.recipe:
        return bool(job.config.moe_grouped_gemm)
    return job.te_layers and job.model.experts > layout.ep and not job.config.add_bias_linear


def decide_recipe_settings(job: Job, layout: Layout, decisions: Decisions) -> None:
    """Decides every field of RecipeSettings; but none for a recipe that is not ours, or for a plain rehearsal."""
    if not job.recipe or job.without_gpu:
        return

    def choose(setting: Setting[T], value: T, reason: str) -> None:
        if setting in decisions.request.pins:
            decisions.grant(setting)
        elif not job.megatron_ddp and any(target.part == "ddp" for target in setting.targets):
            decisions.decide(setting, setting.default, "PyTorch's DDP has no such setting.")
        else:
            decisions.decide(setting, value, reason)

    choose(RecipeSettings.use_te_rng_tracker, layout.cuda_graphs, "CUDA graphs need it, and nothing else does.")
    for needed, value in _FSDP_NEEDS.items():
        if layout.fsdp:
            choose(needed, value, "FSDP needs it.")
        else:
            choose(needed, None, nemo_quirks.WITHOUT_FSDP_REASON)

    averaging = RecipeSettings.average_in_collective
    if layout.fsdp:
        choose(averaging, False, "FSDP cannot be built with it; our callback turns it on afterwards.")
    else:
        choose(averaging, True, "NCCL averages the gradients as it reduces them, at no cost.")

    loss_kernel = RecipeSettings.cross_entropy_fusion_impl
    if job.synthetic_data:
        choose(loss_kernel, "te", "TE's fused cross-entropy, as in NVIDIA's benchmarks.")
    else:
        choose(loss_kernel, "native", "Megatron has withdrawn TE's cross-entropy, which is unstable in long runs.")

    precision_aware = RecipeSettings.use_precision_aware_optimizer
    if layout.fsdp:
        choose(precision_aware, False, "Under FSDP it would never update a weight.")
    elif not job.distributed_optimizer:
        choose(precision_aware, False, "It needs the distributed optimizer.")
    else:
        choose(precision_aware, job.precision == "bf16", "NVIDIA's runs use it in bf16 only.")

    if job.precision == "fp16":
        choose(RecipeSettings.check_for_nan_in_grad, False, "In fp16, an overflow only skips a step.")
    else:
        reason = "The check stalls the GPU, so only a run on real data has it."
        choose(RecipeSettings.check_for_nan_in_grad, not job.synthetic_data, reason)
    choose(RecipeSettings.log_every_n_steps, 1, "Every step is logged, as in NVIDIA's runs.")
    if job.model.experts:
        for setting, value, reason in _expert_kernels(job, layout):
            choose(setting, value, reason)


def _expert_kernels(job: Job, layout: Layout) -> Iterator[tuple[Setting[bool | None], bool, str]]:
    if groups_experts(job, layout):
        yield RecipeSettings.moe_grouped_gemm, True, "One call runs the GEMMs of all the experts on a rank."
    else:
        yield (
            RecipeSettings.moe_grouped_gemm,
            False,
            "It needs Transformer Engine, and several experts without biases on a rank.",
        )
    lacks_te = None if job.te_layers else "It needs Transformer Engine's layers."
    reason = "Fewer kernels route and sort the tokens, as in Megatron-Bridge's recipes."
    yield RecipeSettings.moe_permute_fusion, not lacks_te, lacks_te or reason
    why_not = lacks_te or why_no_router_fusion(job)
    yield RecipeSettings.moe_router_fusion, not why_not, why_not or reason


def why_no_router_fusion(job: Job) -> str | None:
    if job.deterministic:
        return "It is not known to sum in a repeatable order."
    if job.precision == "fp16":
        return "In fp16 its balancing loss could overflow under the loss scale."
    if job.config.moe_router_dtype == "fp64" or job.config.moe_router_padding_for_fp8:
        return "It fails with a router in fp64, and with moe_router_padding_for_fp8."
    if job.config.moe_router_load_balancing_type == "sinkhorn":
        return "Sinkhorn routing has no fused kernel."
    return None
