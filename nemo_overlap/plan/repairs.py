"""Settings of any recipe that crash it, and that can be turned off without changing what is learned."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import Ledger, Obstacle

REPAIRED = ("use_transformer_engine_full_layer_spec", "average_in_collective", "gradient_accumulation_fusion")


def decide_repairs(job: Job, layout: Layout, ledger: Ledger) -> dict[str, Any]:
    """Returns the fields of Knobs that our callback turns off. Without that callback, each is an error."""
    repairs = {}
    for name, obstacle in _crashes(job, layout):
        if ledger.request.mode == "stock":
            way_out = "Turn it off, or let nemo_overlap.with_overlap(recipe) do so."
            ledger.findings.append(error(obstacle.code, f"{name}=True cannot work. {obstacle.why} {way_out}"))
        else:
            repairs[name] = False
            ledger.explain(name, obstacle.why, "derived")
            if getattr(job.knobs, name):  # else it is only NeMo's default
                ledger.fall_back(obstacle.code, f"{name}=True is turned off. {obstacle.why}")
    if ledger.request.mode == "stock":
        ledger.findings += _unrepaired(job, layout)
    return repairs


def _unrepaired(job: Job, layout: Layout) -> Iterator[Finding]:
    """Megatron's defects that our callback repairs in the live objects."""
    bf16_gradients = job.precision not in ("fp16", "fp32") and not job.grad_reduce_in_fp32
    if layout.fsdp and layout.replicas > 1 and bf16_gradients:
        yield error(
            "fsdp-gradients",
            "With bf16 gradients, Megatron's FSDP counts each micro-batch DP times as much as the one before, and "
            "trains wrongly. Use nemo_overlap.with_overlap(recipe), which repairs it, or set grad_reduce_in_fp32=True.",
        )
    elif layout.fsdp and layout.replicas > 1 and job.model.tied_embeddings:
        yield error(
            "fsdp-gradients",
            "With tied embeddings, the ranks of Megatron's FSDP can reduce their last gradients in different orders, "
            "and hang. Use nemo_overlap.with_overlap(recipe), which repairs it.",
        )
    if job.knobs.use_precision_aware_optimizer and job.writes_checkpoints and not (job.fp8 or layout.fsdp):
        yield warning(
            "precision-aware-resume",
            "With use_precision_aware_optimizer=True, Megatron fails as it loads the optimizer's state, so this run "
            "could not resume. Use nemo_overlap.with_overlap(recipe), which repairs it, or turn that off.",
        )


def _crashes(job: Job, layout: Layout) -> Iterator[tuple[str, Obstacle]]:
    if job.knobs.use_transformer_engine_full_layer_spec and job.te_layers:
        why = "Its layer class is in nemo.collections.nlp, which NeMo no longer ships."
        yield "use_transformer_engine_full_layer_spec", Obstacle("full-layer-spec", why)
    if job.knobs.average_in_collective and layout.fsdp:
        why = "Megatron's FSDP then asks for the size of a process group that it does not have."
        yield "average_in_collective", Obstacle("fsdp-averaging", why)
    if job.knobs.gradient_accumulation_fusion is not False and layout.fsdp:
        why = "FSDP cannot run with it, and NeMo turns it off only once the layers are built."
        yield "gradient_accumulation_fusion", Obstacle("fsdp-companions", why)
