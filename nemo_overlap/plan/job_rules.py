"""Rules on the settings around the overlap, which Megatron checks late, or not at all."""

from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.hardware import CPU, GPUS, Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout

_NEED_THE_EMULATOR = ("fsdp", "offload_layers", "buffer_registration")


def hardware_findings(job: Job, gpu: Gpu) -> Iterator[Finding]:
    """What does not depend on the layout."""
    if not gpu.supports(job.precision):
        able = [key for key, other in GPUS.items() if other.supports(job.precision)]
        way_out = f"Use precision={'bf16' if gpu.supports('bf16') else 'fp16'}, or one of {', '.join(able)}."
        yield error("precision-unsupported", f"{gpu.key} cannot compute in {job.precision}. {way_out}")
    if gpu is not CPU and gpu.key not in GPUS:
        message = (
            f"{gpu.key} is not in our table. It is treated by its compute capability, {gpu.capability[0]}."
            f"{gpu.capability[1]}, like a {gpu.like} without NVLink, and gets no estimate of speed."
        )
        yield warning("unlisted-gpu", message)
    if gpu.rack_scale and job.gpus_per_node > gpu.gpus_per_node:
        message = f"A {gpu.key} node has {gpu.gpus_per_node} GPUs, not {job.gpus_per_node}. Set num_gpus_per_node."
        yield warning("gpus-per-node", message)


def setting_findings(job: Job, layout: Layout) -> Iterator[Finding]:
    """`job.knobs` must already hold the companions that the plan sets."""
    yield from _companion_errors(job, layout)
    yield from _expert_findings(job)
    if job.precision == "mxfp8" and job.knobs.reuse_grad_buf_for_mxfp8_param_ag:
        yield error(
            "mxfp8-reuses-gradient-buffer",
            "With reuse_grad_buf_for_mxfp8_param_ag=True, NeMo never copies the updated weights back, and the loss "
            "stalls or becomes NaN. Turn off that and fp8_param_gather in trainer.plugins.",
        )
    if job.model_seq_length not in (None, job.seq_length):
        longer = job.seq_length > (job.model_seq_length or 0)
        yield (warning if longer else note)(
            "seq-length-mismatch",
            f"The data has {job.seq_length} tokens a sample and the model is configured for {job.model_seq_length}. "
            "Set model.config.seq_length too, unless that is meant.",
        )
    yield from _rehearsal_errors(job, layout)
    if job.saves and not job.run_dir:
        yield error(
            "dir-not-kept",
            "No dir is set, so checkpoints would go to a folder that is new for each submission, and a resubmitted job "
            "would start again from step 0. Set dir to a folder that outlives the job.",
        )
    if layout.fsdp and (why := why_not_fsdp(job)):
        yield error("fsdp-checkpoint", f"{why} Set fsdp=false, or keep FSDP for runs without checkpoints.")
    te_loss = job.knobs.cross_entropy_fusion_impl == "te" and job.knobs.cross_entropy_loss_fusion is not False
    if te_loss and not job.synthetic_data:
        yield warning(
            "te-cross-entropy",
            "cross_entropy_fusion_impl='te' keeps the loss's gradient in 16 bits, and Megatron has withdrawn it as "
            "unstable in long runs. Before TE 2.11 it also misapplies a loss mask. Set it to 'native' for real data.",
        )


def why_not_fsdp(job: Job) -> str | None:
    """What rules FSDP out for this job, in any layout."""
    if job.restores:
        return "NeMo cannot load restore_from's checkpoint under FSDP."
    if job.writes_checkpoints:
        return "This job saves, and NeMo cannot resume from what it saves under FSDP."
    return None


def _rehearsal_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    if job.rehearsal and layout.cuda_graphs:
        way_out = "Leave that out; `nemo-overlap preflight` runs them without computing."
        yield error("rehearsal-needs-gpu", f"A CPU cannot rehearse cuda_graphs. {way_out}")
    asked = [name for name in _NEED_THE_EMULATOR if getattr(layout, name)]
    if job.precision == "fp16":
        asked.append("fp16")
    if job.without_gpu and asked:
        message = f"A plain rehearsal cannot run {', '.join(asked)}. Add emulate=True, or leave that out."
        yield error("rehearsal-needs-gpu", message)


def _companion_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    knobs = job.knobs
    if layout.cuda_graphs and not knobs.use_te_rng_tracker:
        yield error("cuda-graphs-companions", "CUDA graphs need trainer.strategy.use_te_rng_tracker=True. Set it.")
    if knobs.enable_cuda_graph:
        yield error(
            "cuda-graphs-companions",
            "enable_cuda_graph=True fails when NeMo validates the config a second time. "
            "Set model.config.cuda_graph_impl='local' in its place.",
        )
    if not layout.fsdp:
        return
    missing = {
        "trainer.strategy.ddp.use_megatron_fsdp=True": not knobs.use_megatron_fsdp,
        "trainer.strategy.save_ckpt_format='fsdp_dtensor'": knobs.save_ckpt_format != "fsdp_dtensor",
    }
    if any(missing.values()):
        yield error("fsdp-companions", f"FSDP also needs {' and '.join(k for k, v in missing.items() if v)}.")
    if knobs.use_precision_aware_optimizer:
        yield error(
            "fsdp-precision-aware",
            "With use_precision_aware_optimizer=True, Adam looks for gradients where FSDP puts none, and no weight "
            "ever changes. Turn it off in optim.config, or do without FSDP.",
        )
    if not knobs.init_model_with_meta_device:
        yield warning(
            "fsdp-companions",
            "Without model.config.init_model_with_meta_device=True, each GPU builds the whole model before FSDP "
            "shards it. Set it, unless the model fits on one GPU.",
        )


def _expert_findings(job: Job) -> Iterator[Finding]:
    knobs = job.knobs
    for name in ("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"):
        if getattr(knobs, name):
            message = f"{name}=True needs a forward step that returns a schedule plan, which NeMo lacks. Turn it off."
            yield error("expert-overlap-unsupported", message)
    if not knobs.moe_shared_expert_overlap:
        return
    if not knobs.moe_shared_expert_intermediate_size:
        yield note("shared-expert-overlap", "moe_shared_expert_overlap=True does nothing: no expert is shared.")
    elif knobs.moe_token_dispatcher_type != "alltoall" or "shared_experts" in (knobs.recompute_modules or ()):
        yield error(
            "shared-expert-overlap",
            "moe_shared_expert_overlap=True needs the alltoall dispatcher (this is "
            f"{knobs.moe_token_dispatcher_type}) and no recompute of shared_experts. Change those, or turn it off.",
        )
