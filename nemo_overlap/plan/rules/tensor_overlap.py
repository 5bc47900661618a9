"""Tensor-parallel overlap: whether Transformer Engine's userbuffers can run."""

from collections.abc import Iterator

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import layer_time
from nemo_overlap.plan.estimate.margin import LEAST_GAIN, NEGLIGIBLE_GIB, is_small_gain, is_thrifty
from nemo_overlap.plan.estimate.memory import GIB, can_estimate, userbuffer_bytes
from nemo_overlap.plan.findings import error, warning
from nemo_overlap.plan.records.hardware import Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules import bridge_quirks, nemo_quirks
from nemo_overlap.plan.rules.decisions import Decisions, Obstacle
from nemo_overlap.plan.rules.userbuffer_choice import decide_table

_KERNEL_SIZES = (2, 4, 8, 16, 32)


def decide_tensor_overlap(job: Job, hardware: Hardware, layout: Layout, decisions: Decisions) -> None:
    on = switch_tensor_overlap(job, hardware, layout, decisions)

    backend = OverlapSettings.tp_comm_bootstrap_backend
    if backend in decisions.request.pins:
        decisions.grant(backend)
    else:
        reason = "Left unset, TE would prefer MPI whenever torch has it, however the job was launched."
        decisions.decide(backend, "nccl", reason)
    if on and decisions[backend] == "mpi" and job.launcher == "torchrun":
        message = "tp_comm_bootstrap_backend=mpi needs ranks started by MPI, and torchrun starts these. Use nccl."
        decisions.findings.append(error("mpi-under-torchrun", message))

    if on:
        decide_table(job, hardware.gpu, layout, decisions)
    else:
        decisions.decide(OverlapSettings.tp_comm_overlap_cfg, None, "TP overlap is off.")
        decisions.report_unused(OverlapSettings.tp_comm_overlap_cfg, OverlapSettings.tp_comm_overlap)


def switch_tensor_overlap(job: Job, hardware: Hardware, layout: Layout, decisions: Decisions) -> bool:
    obstacle = next(_obstacles(job, hardware, layout, decisions.request), None)
    by_default, reason = _default(job, layout, decisions.request)
    if by_default and not obstacle and (why_not := _why_not_worth_its_memory(job, hardware.gpu, layout)):
        by_default, reason = False, why_not
    on = decisions.switch(OverlapSettings.tp_comm_overlap, obstacle, by_default, reason)
    # Nobody asked, but the user would expect it. Without NVLink there is nothing that they could change.
    expected = by_default and decisions.asked(OverlapSettings.tp_comm_overlap) is None and hardware.gpu.nvlink_gb_per_s
    if expected and obstacle and obstacle.harmful:
        decisions.findings.append(warning(obstacle.code, f"TP overlap stays off, which costs speed. {obstacle.why}"))
    return on


def _default(job: Job, layout: Layout, request: Request) -> tuple[bool, str]:
    ask = "tp_comm_overlap=True turns it on."
    if not request.tunes:
        return False, f"{nemo_quirks.TP_OVERLAP_REASON}; {ask}"
    if job.deterministic:
        return False, f"Userbuffers are not known to sum in a repeatable order; {ask}"
    if job.model.experts:
        return False, f"Expert GEMMs cannot use it, and NVIDIA's runs leave it off; {ask}"
    if job.adapters or not job.model.is_standard_transformer:
        return False, f"Nobody has measured it for this kind of model; {ask}"
    return True, f"TP {layout.tp} has sequence parallelism and stays within NVLink, so GEMMs can hide its collectives."


def _why_not_worth_its_memory(job: Job, gpu: Gpu, layout: Layout) -> str | None:
    """Weighs the userbuffers, which grow with the sequence while attention leaves them less and less to gain."""
    gib = userbuffer_bytes(job, layout) / GIB
    if gib <= NEGLIGIBLE_GIB or not (is_thrifty(job, gpu) and can_estimate(job, gpu)):
        return None
    overlapped_s, blocking_s = (layer_time(job, with_rates(gpu), layout, on, FITTED).whole for on in (True, False))
    if not is_small_gain(overlapped_s, blocking_s):
        return None
    ask = "tp_comm_overlap=True turns it on."
    return f"Its buffers would take {gib:.0f} GiB for a predicted gain under {LEAST_GAIN:.0%}; {ask}"


def _obstacles(job: Job, hardware: Hardware, layout: Layout, request: Request) -> Iterator[Obstacle]:
    tp, gpu, config = layout.tp, hardware.gpu, job.config
    if tp < 2:
        yield Obstacle("tp-overlap-needs-tp", "TP is 1, so there is no collective to hide.")
    if not layout.sequence_parallel:
        yield Obstacle("tp-overlap-needs-sequence-parallel", "It needs sequence_parallel=True.")
    if not (hardware.transformer_engine and job.te_layers):
        yield Obstacle("tp-overlap-needs-te", "It needs Transformer Engine's layers on a GPU.")
    if config.multi_latent_attention:
        yield Obstacle("tp-overlap-latent-attention", "Megatron has no userbuffers for latent attention.")
    if tp not in _KERNEL_SIZES:
        why = f"Userbuffers have kernels for TP 2, 4, 8, 16 and 32; at TP {tp} none would be launched, silently."
        yield Obstacle("tp-overlap-no-kernel", why, harmful=True)
    reach = job.gpus if job.emulated else gpu.nvlink_reach(job.gpus_per_node)
    if tp > reach or (not gpu.rack_scale and job.gpus > reach and reach % tp):
        why = f"Each group of TP {tp} must lie in one NVLink domain, which here is {reach} {gpu.key} ranks. Lower tp."
        yield Obstacle("tp-overlap-beyond-nvlink", why, harmful=True)
    if hardware.split_tp_group:
        why = f"A TP group spans {hardware.split_tp_group}, which share no NVLink fabric. Use Slurm's --segment."
        yield Obstacle("tp-overlap-beyond-nvlink", why, harmful=True)
    if job.ragged_batches or config.variable_seq_lengths:
        why = "Userbuffers have one size, and these batches vary in length. Pad them all (pad_to_max_length)."
        yield Obstacle("tp-overlap-variable-length", why, harmful=True)
    if job.precision in ("fp8_block", "nvfp4"):
        why = "Userbuffers refuse blockwise FP8 and FP4 tensors. Delayed or current scaling and MXFP8 work."
        yield Obstacle("tp-overlap-quantiser", why, harmful=True)
    if job.precision == "mxfp8" and (rows := layout.tokens_per_micro_batch(job)) % (128 * tp):
        why = f"In MXFP8 a micro-batch's {rows} tokens must divide by 128 x TP = {128 * tp}. Change seq_length."
        yield Obstacle("tp-overlap-quantiser", why, harmful=True)
    version = hardware.te_version
    if version in ((2, 0), (2, 1)):
        why = "TE 2.0 and 2.1 are reported to give wrong gradients with it (TE issue 1616). Install 2.2 or newer."
        yield Obstacle("tp-overlap-te-version", why, harmful=True)
    if job.fp8 and config.first_last_layers_bf16 and version and version < (2, 8):
        why = "FP8 with bf16 end layers needs two sets of buffers, which take TE 2.8 and CommOverlapCallback."
        yield Obstacle("tp-overlap-two-precisions", why, harmful=True)
    yield from bridge_quirks.tensor_overlap_obstacles(job)
    yield from nemo_quirks.tensor_overlap_obstacles(job, request)
