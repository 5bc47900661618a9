"""Rules on the settings around the overlap, which Megatron checks late, or not at all."""

from collections.abc import Iterator

from nemo_overlap.plan.estimate.stages import recomputes
from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import CPU, GPUS, Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.rules import bridge_quirks, nemo_quirks
from nemo_overlap.plan.rules.recompute import recompute_findings

_NEED_THE_EMULATOR = (Layout.fsdp, Layout.offload_layers, Layout.buffer_registration)


def hardware_findings(job: Job, gpu: Gpu) -> Iterator[Finding]:
    """Checks what does not depend on the layout."""
    if not gpu.supports(job.precision):
        able = [key for key, other in GPUS.items() if other.supports(job.precision)]
        way_out = f"Use precision={'bf16' if gpu.supports('bf16') else 'fp16'}, or one of {', '.join(able)}."
        yield error("precision-unsupported", f"{gpu.key} cannot compute in {job.precision}. {way_out}")
    if gpu is not CPU and gpu.key not in GPUS:
        nvlink = f"an NVLink domain of {gpu.nvlink_domain}" if gpu.nvlink_gb_per_s else "no NVLink"
        message = (
            f"{gpu.key} is not in our table. It is planned like {gpu.like}, with compute capability "
            f"{gpu.capability[0]}.{gpu.capability[1]}, {gpu.memory_gib:.0f} GiB and {nvlink}, and gets no estimate of "
            "speed."
        )
        yield warning("unlisted-gpu", message)
    if gpu.rack_scale and job.gpus_per_node > gpu.gpus_per_node:
        message = f"A {gpu.key} node has {gpu.gpus_per_node} GPUs, not {job.gpus_per_node}. Set num_gpus_per_node."
        yield warning("gpus-per-node", message)


def option_findings(pins: Pins) -> Iterator[Finding]:
    if pins[RunOptions.profile_ranks] and not pins[RunOptions.profile_steps]:
        message = f"profile_ranks={pins[RunOptions.profile_ranks]} traces nothing alone. Add profile_steps=5-7, say."
        yield warning("profile-without-steps", message)


def setting_findings(job: Job, layout: Layout, context: ContextParallelPlan) -> Iterator[Finding]:
    """Checks the other settings. `job.config` must already hold those that the plan sets."""
    yield from (
        bridge_quirks.setting_errors(job, layout, context) if job.on_bridge else nemo_quirks.setting_errors(job, layout)
    )
    if layout.fsdp:
        yield from _fsdp_findings(job)
    yield from _shared_expert_findings(job, layout)
    yield from recompute_findings(job, layout)
    yield from _optimizer_errors(job, layout)
    if job.model_seq_length not in (None, job.seq_length):
        report = warning if job.seq_length > (job.model_seq_length or 0) else note
        yield report(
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
    te_loss = job.config.cross_entropy_fusion_impl == "te" and job.config.cross_entropy_loss_fusion is not False
    if te_loss and not job.synthetic_data:
        yield warning(
            "te-cross-entropy",
            "cross_entropy_fusion_impl='te' keeps the loss's gradient in 16 bits, and Megatron has withdrawn it as "
            "unstable in long runs. Before TE 2.11 it also misapplies a loss mask. Set it to 'native' for real data.",
        )


def _optimizer_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    needs_it = "needs the distributed optimizer. Set optim.config.use_distributed_optimizer=True, or drop it."
    if layout.optimizer_instances > 1 and not job.distributed_optimizer:
        yield error("optimizer-instances", f"optimizer_instances={layout.optimizer_instances} {needs_it}")
    if not job.config.use_precision_aware_optimizer:
        return
    if not job.distributed_optimizer:
        yield error("precision-aware-conflict", f"use_precision_aware_optimizer=True {needs_it}")
    elif job.precision == "fp16" and not job.grad_reduce_in_fp32 and job.config.clip_grad != 0:
        yield error(
            "precision-aware-conflict",
            "With use_precision_aware_optimizer=True, Megatron clips only bf16 and fp32 gradients, and these are fp16. "
            "Turn it off in optim.config, or set grad_reduce_in_fp32=True.",
        )


def _rehearsal_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    if job.rehearsal and layout.cuda_graphs:
        way_out = "Leave that out; `nemo-overlap preflight` runs them without computing."
        yield error("rehearsal-needs-gpu", f"A CPU cannot rehearse cuda_graphs. {way_out}")
    asked = [setting.name for setting in _NEED_THE_EMULATOR if setting.of(layout)]
    if job.precision == "fp16":
        asked.append(job.precision)
    if job.without_gpu and asked:
        way_out = "Leave that out." if job.on_bridge else "Add emulate=True, or leave that out."
        message = f"A plain rehearsal cannot run {', '.join(asked)}. {way_out}"
        yield error("rehearsal-needs-gpu", message)


def _fsdp_findings(job: Job) -> Iterator[Finding]:
    config = job.config
    if config.use_precision_aware_optimizer and not job.on_bridge:  # whose later Megatron has mended that
        yield error(
            "fsdp-precision-aware",
            "With use_precision_aware_optimizer=True, Adam looks for gradients where FSDP puts none, and no weight "
            "ever changes. Turn it off in optim.config, or do without FSDP.",
        )
    if not config.init_model_with_meta_device:
        yield warning(
            "fsdp-companions",
            "Without model.config.init_model_with_meta_device=True, each GPU builds the whole model before FSDP "
            "shards it. Set it, unless the model fits on one GPU.",
        )


def _shared_expert_findings(job: Job, layout: Layout) -> Iterator[Finding]:
    config = job.config
    if job.model.shared_ffn and job.precision == "fp8" and not recomputes(layout, "shared_experts"):
        yield error(
            "shared-expert-scaling",
            "Megatron has shared experts keep their input unquantised, which Transformer Engine refuses under FP8's "
            "delayed scaling. Use current scaling: precision=fp8_current, or fp8_recipe='tensorwise' in NeMo's plugin.",
        )
    if not config.moe_shared_expert_overlap:
        return
    dispatchers = ("alltoall", "flex") if job.on_bridge else ("alltoall",)
    if not config.moe_shared_expert_intermediate_size:
        yield note("shared-expert-overlap", "moe_shared_expert_overlap=True does nothing: no expert is shared.")
    elif config.moe_token_dispatcher_type not in dispatchers or recomputes(layout, "shared_experts"):
        yield error(
            "shared-expert-overlap",
            f"moe_shared_expert_overlap=True needs the {' or '.join(dispatchers)} dispatcher (this is "
            f"{config.moe_token_dispatcher_type}) and no recompute of shared_experts. Change those, or turn it off.",
        )
