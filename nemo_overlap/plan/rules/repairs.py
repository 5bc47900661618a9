"""Settings of any recipe that crash it, and that can be turned off without changing what is learned."""

from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.decisions import Decisions, Obstacle


def decide_repairs(job: Job, layout: Layout, decisions: Decisions) -> None:
    """Turns those settings off. Without our callback to do so, each is an error."""
    decisions.findings += _beyond_repair(job)
    if not decisions.request.corrects:
        for setting, obstacle in _crashes(job, layout):
            decisions.refuse(setting, obstacle)
        decisions.findings += _unrepaired(job, layout)
        return
    for setting, obstacle in _crashes(job, layout):
        decisions.decide(setting, False, obstacle.why, "derived")
        if setting.of(job.config):  # else it is only the library's default
            decisions.fall_back(obstacle.code, f"{setting.name}=True is turned off. {obstacle.why}")


def _beyond_repair(job: Job) -> Iterator[Finding]:
    config = job.config
    has_remainders = config.use_precision_aware_optimizer and job.precision == "bf16"
    if config.ckpt_optim_fully_reshardable and has_remainders and job.writes_checkpoints:
        yield warning(
            "precision-aware-resume",
            "With ckpt_optim_fully_reshardable=True, Megatron saves the precision-aware optimizer's state in a form "
            "that it cannot load, so this run could not resume. Remove that setting: with our callback, the default "
            "format loads into any layout too.",
        )


def _unrepaired(job: Job, layout: Layout) -> Iterator[Finding]:
    """Yields the defects of Megatron that our callback repairs in the live objects."""
    if job.on_bridge:  # each is NeMo's own, or of the Megatron that NeMo needs
        return
    bf16_gradients = (job.precision == "bf16" or job.quantised) and not job.grad_reduce_in_fp32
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
    if job.precision == "fp16" and job.config.fp16_loss_scale != 1:
        yield error(
            "fp16-loss-scale",
            "In fp16, Megatron divides every gradient by the loss scale, and NeMo never multiplies the loss by it. The "
            "job would run and not learn. Use nemo_overlap.with_overlap(recipe), which repairs it, or use bf16.",
        )
    if job.precision == "nvfp4":
        yield warning(
            "nvfp4-conflict",
            "If validation comes before the first step, Transformer Engine keeps NVFP4 weights that no backward pass "
            "can read. Use nemo_overlap.with_overlap(recipe), which repairs it, or set trainer.num_sanity_val_steps=0.",
        )
    if job.config.use_precision_aware_optimizer and job.writes_checkpoints and not (job.fp8 or layout.fsdp):
        yield warning(
            "precision-aware-resume",
            "With use_precision_aware_optimizer=True, Megatron fails as it loads the optimizer's state, so this run "
            "could not resume. Use nemo_overlap.with_overlap(recipe), which repairs it, or turn that off.",
        )


def _crashes(job: Job, layout: Layout) -> Iterator[tuple[Setting[bool | None], Obstacle]]:
    if job.config.average_in_collective and layout.fsdp and not job.on_bridge:
        why = "Megatron's FSDP then asks for the size of a process group that it does not have."
        yield RecipeSettings.average_in_collective, Obstacle("fsdp-averaging", why)
    if job.config.check_for_nan_in_grad and job.precision == "fp16":
        why = "In fp16 the loss scale is found by overflowing, and this check would end the job at the first overflow."
        yield RecipeSettings.check_for_nan_in_grad, Obstacle("fp16-overflow-check", why)
    yield from nemo_quirks.crashes(job, layout)
