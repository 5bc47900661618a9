"""Settings of any recipe that crash it, and that can be turned off without changing what is learned."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import error
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import Ledger, Obstacle

REPAIRED = ("use_transformer_engine_full_layer_spec", "average_in_collective")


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
            ledger.fall_back(obstacle.code, f"{name}=True is turned off. {obstacle.why}")
    bf16_gradients = job.precision not in ("fp16", "fp32") and not job.grad_reduce_in_fp32
    if ledger.request.mode == "stock" and layout.fsdp and layout.replicas > 1 and bf16_gradients:
        message = (
            "With bf16 gradients, Megatron's FSDP counts each micro-batch DP times as much as the one before, and "
            "trains wrongly. Use nemo_overlap.with_overlap(recipe), which repairs it, or set grad_reduce_in_fp32=True."
        )
        ledger.findings.append(error("fsdp-gradients", message))
    return repairs


def _crashes(job: Job, layout: Layout) -> Iterator[tuple[str, Obstacle]]:
    if job.knobs.use_transformer_engine_full_layer_spec and job.te_layers:
        why = "Its layer class is in nemo.collections.nlp, which NeMo no longer ships."
        yield "use_transformer_engine_full_layer_spec", Obstacle("full-layer-spec", why)
    if job.knobs.average_in_collective and layout.fsdp:
        why = "Megatron's FSDP then asks for the size of a process group that it does not have."
        yield "average_in_collective", Obstacle("fsdp-averaging", why)
