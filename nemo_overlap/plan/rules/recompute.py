"""What Megatron needs of the fields that say how activations are recomputed."""

from collections.abc import Iterator
from math import gcd

from nemo_overlap.plan.estimate.stages import chunk_layers
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.parsing.recompute_modules import MODULES, NO_MODULES, module_list
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.rules.pipeline_split import divisors_in_words, split_errors
from nemo_overlap.plan.rules.recipe_settings import groups_experts


def recompute_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    """Yields those that another layout could be free of, so that a search avoids them."""
    config = job.config
    if (layout.recompute == "full") != (layout.recompute_layers > 0):
        yield error(
            "recompute-layers",
            f"recompute={layout.recompute} contradicts recompute_layers={layout.recompute_layers}: "
            "only recompute=full counts layers, and it needs at least one. Drop one of the two.",
        )
    elif layout.recompute == "full" and config.recompute_method == "uniform" and not any(split_errors(job, layout)):
        unit, sizes = (
            config.recompute_num_layers or layout.recompute_layers,
            sorted(set(map(round, chunk_layers(job, layout)))),
        )
        if gcd(*sizes) % unit:
            yield error(
                "recompute-unit",
                f"recompute_method='uniform' recomputes {unit} layers at a time, and would run past the end of a model "
                f"chunk of {' or '.join(map(str, sizes))}. Choose model.config.recompute_num_layers from "
                f"{divisors_in_words(gcd(*sizes))}.",
            )
    if layout.recompute == "selective":
        yield from _module_errors(job, layout)
    if config.distribute_saved_activations and layout.recompute != "none" and layout.sequence_parallel:
        message = "Sequence parallelism has split the saved activations already, and Megatron refuses to do so again."
        yield error("recompute-fields", f"{message} Set model.config.distribute_saved_activations=False.")


def _module_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    for module in module_list(layout.recompute_modules):
        if why := _why_not_recomputed(job, layout, module):
            yield error("recompute-fields", f"recompute_modules has {module!r}, which {why}")


def recompute_findings(job: Job, layout: Layout) -> Iterator[Finding]:
    method, layers, modules = job.config.recompute_method, job.config.recompute_num_layers, layout.recompute_modules
    if layout.recompute != "selective" and modules != NO_MODULES:
        message = f"recompute_modules={modules} does nothing with recompute={layout.recompute}."
        yield warning("recompute-fields", f"{message} Set recompute=selective, or drop the modules.")
    if layout.recompute == "none":
        if layers and (job.recipe or layers != 1):  # NeMo's T5 has 1 by default
            message = f"model.config.recompute_num_layers={layers} does nothing without recompute_granularity='full'."
            yield warning("recompute-fields", f"{message} Set that too, or remove the number.")
        return
    if method not in (None, "block", "uniform"):
        yield error("recompute-fields", f"model.config.recompute_method={method!r} must be 'block' or 'uniform'.")
    if layout.recompute != "selective":
        return
    if job.recipe and modules == NO_MODULES:
        message = "recompute=selective has no recompute_modules, so Megatron takes core_attn."
        yield warning("recompute-fields", f"{message} Name the modules, or set recompute=none.")
    if layers is not None:
        message = f"Selective recompute covers every layer, and Megatron refuses recompute_num_layers={layers}."
        yield error("recompute-fields", f"{message} Set model.config.recompute_num_layers=None.")
    for unsupported in (module for module in module_list(modules) if _beyond_delayed_scaling(job, module)):
        # NeMo turns FP8 on after Megatron has checked the config, which only a second chunk checks again.
        report = error if layout.interleaved or _keeps_original_input(job, unsupported) else warning
        yield report(
            "recompute-fields",
            f"Megatron does not support recompute of {unsupported!r} under FP8's delayed scaling. Remove it "
            "from recompute_modules, or use precision=fp8_current.",
        )
    if job.recipe and (idle := [module for module in module_list(modules) if not _has_module(job, module)]):
        useful = useful_modules(job, layout)
        way_out = f"Choose from {', '.join(useful)}." if useful else "Remove recompute_modules."
        yield warning("recompute-fields", f"This model has no {' or '.join(idle)} of its own to recompute. {way_out}")


def useful_modules(job: Job, layout: Layout) -> list[str]:
    """Lists the modules whose recompute works in this job, and saves it memory."""
    return [
        module
        for module in MODULES
        if _has_module(job, module)
        and not (module == "core_attn" and job.te_layers)  # fused attention keeps no scores
        and not (_beyond_delayed_scaling(job, module) or _why_not_recomputed(job, layout, module))
    ]


def _has_module(job: Job, module: str) -> bool:
    model = job.model
    needs = {
        "layernorm": model.experts or model.kv_rank,  # any other norm is a part of the next linear layer
        "moe_act": model.experts,
        "mla_up_proj": model.kv_rank,
        "mlp": not model.experts or model.dense_layers,
        "moe": model.experts,
        "shared_experts": model.shared_ffn,
    }
    return bool(needs.get(module, True))


def _beyond_delayed_scaling(job: Job, module: str) -> bool:
    return job.precision == "fp8" and module in ("moe_act", "layernorm")


def _keeps_original_input(job: Job, module: str) -> bool:
    """Tells whether the linear layer after this module is told to keep its input, which delayed scaling refuses."""
    return module == "moe_act" or bool(job.model.kv_rank)


def _why_not_recomputed(job: Job, layout: Layout, module: str) -> str | None:
    if module == "moe_act" and not job.model.experts:
        return "only a model with experts has. Remove it."
    if module == "moe_act" and not groups_experts(job, layout):
        return "needs grouped experts. Set model.config.moe_grouped_gemm=True, or remove it."
    if module == "mla_up_proj" and not job.config.multi_latent_attention:
        return "only a model with latent attention has. Remove it."
    if module == "layernorm" and not job.te_layers:
        return "needs Transformer Engine's layers. Remove it, or rehearse with emulate=True."
    if job.precision == "nvfp4" and module != "core_attn":
        return (
            "Megatron would run again in bf16, and not in NVFP4. Remove it, and save memory with offload or more nodes."
        )
    return None
