"""What Megatron needs of the fields that say how activations are recomputed."""

from collections.abc import Iterator
from math import gcd

from nemo_overlap.plan.findings import Finding, error, suggest, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.rules.pipeline_split import chunk_sizes, divisors_in_words, split_errors

_MODULES = ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts")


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
        unit, sizes = config.recompute_num_layers or layout.recompute_layers, sorted(chunk_sizes(job, layout))
        if gcd(*sizes) % unit:
            yield error(
                "recompute-unit",
                f"recompute_method='uniform' recomputes {unit} layers at a time, and would run past the end of a model "
                f"chunk of {' or '.join(map(str, sizes))}. Choose model.config.recompute_num_layers from "
                f"{divisors_in_words(gcd(*sizes))}.",
            )
    if config.distribute_saved_activations and layout.recompute != "none" and layout.sequence_parallel:
        message = "Sequence parallelism has split the saved activations already, and Megatron refuses to do so again."
        yield error("recompute-fields", f"{message} Set model.config.distribute_saved_activations=False.")


def recompute_findings(job: Job, layout: Layout) -> Iterator[Finding]:
    method, layers = job.config.recompute_method, job.config.recompute_num_layers
    if layout.recompute == "none":
        if layers and (job.recipe or layers != 1):  # NeMo's T5 has 1 by default
            message = f"model.config.recompute_num_layers={layers} does nothing without recompute_granularity='full'."
            yield warning("recompute-fields", f"{message} Set that too, or remove the number.")
        return
    if method not in (None, "block", "uniform"):
        yield error("recompute-fields", f"model.config.recompute_method={method!r} must be 'block' or 'uniform'.")
    if layout.recompute == "selective":
        if layers is not None:
            message = f"Selective recompute covers every layer, and Megatron refuses recompute_num_layers={layers}."
            yield error("recompute-fields", f"{message} Set model.config.recompute_num_layers=None.")
        for module in job.config.recompute_modules or ():
            if why := _why_not_recomputed(job, module):
                yield error("recompute-fields", f"model.config.recompute_modules has {module!r}, which {why}")
        if unsupported := _beyond_delayed_scaling(job):
            # NeMo turns FP8 on after Megatron has checked the config, which only a second chunk checks again.
            report = error if layout.interleaved else warning
            yield report(
                "recompute-fields",
                f"Megatron does not support recompute of {unsupported!r} under FP8's delayed scaling. Remove it "
                "from recompute_modules, or change fp8_recipe.",
            )


def _beyond_delayed_scaling(job: Job) -> str | None:
    if job.precision != "fp8" or job.config.fp8_recipe not in (None, "delayed"):
        return None
    return next((module for module in job.config.recompute_modules or () if module in ("moe_act", "layernorm")), None)


def _why_not_recomputed(job: Job, module: str) -> str | None:
    config = job.config
    if module not in _MODULES:
        return f"is unknown. {suggest(str(module), _MODULES)}"
    if module == "moe_act" and not config.moe_grouped_gemm:
        return "needs moe_grouped_gemm=True. Set that, or remove it."
    if module == "mla_up_proj" and not config.multi_latent_attention:
        return "only a model with latent attention has. Remove it."
    return None
