"""What Transformer Engine 2.9 and Megatron need of a job that computes in FP8 or NVFP4."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


class _Multiples(NamedTuple):
    """What a linear layer's input must divide by."""

    rows: int  # on one rank
    gathered_rows: int  # of all TP ranks, which a GEMM gets
    width: int


_MULTIPLES = {
    "fp8": _Multiples(8, 8, 16),
    "fp8_current": _Multiples(8, 8, 16),
    "fp8_block": _Multiples(16, 16, 16),
    "mxfp8": _Multiples(32, 32, 32),
    "nvfp4": _Multiples(16, 32, 32),
}
_BLOCK = 128  # of fp8_block. Sequence parallelism gathers only whole ones
_TRANSPOSED_ROWS = 16  # before Blackwell an FP8 GEMM reads a transposed copy, whose lines must have 16 bytes


def shape_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    """Yields those that another layout could be free of, on any GPU."""
    model, multiples = job.model, _MULTIPLES[job.precision]
    gathers_blocks = job.precision == "fp8_block" and layout.sequence_parallel and layout.tp > 1
    shards = layout.cp * (layout.tp if layout.sequence_parallel else 1)
    of_rows = _BLOCK if gathers_blocks else multiples.rows
    own = list(_row_errors(job, layout, shards, of_rows))
    yield from own or _row_errors(job, layout, layout.cp, multiples.gathered_rows)
    if job.precision == "nvfp4":
        yield from _nvfp4_errors(job, layout, multiples.gathered_rows)
    if not model.is_standard_transformer:
        return
    widths = {
        "hidden size": (model.hidden, _BLOCK if gathers_blocks else multiples.width),
        "attention's width": (model.heads * model.head_dim // layout.tp, multiples.width),
        "MLP's width": (model.ffn // (layout.etp if model.experts else layout.tp), multiples.width),
    }
    for name, (width, multiple) in widths.items():
        if width % multiple:
            message = f"In {job.precision}, the {name} on one rank must divide by {multiple}, and it is {width}"
            yield error("fp8-shape", f"{message} at TP {layout.tp}. Use bf16, or a tp or a model where it does.")


def _row_errors(job: Job, layout: Layout, shards: int, multiple: int) -> Iterator[Finding]:
    rows, remainder = divmod(job.seq_length * layout.micro_batch_size, shards)
    if rows % multiple and not remainder and not job.ragged_batches:
        yield error(
            "fp8-shape",
            f"In {job.precision}, the tokens of a micro-batch on one rank must divide by {multiple}, and there are "
            f"{job.seq_length} x {layout.micro_batch_size} / {shards} = {rows}. Make seq_length a multiple of "
            f"{2 * multiple * shards}, or use bf16.",
        )


def _nvfp4_errors(job: Job, layout: Layout, multiple: int) -> Iterator[Finding]:
    model = job.model
    if layout.recompute == "full":
        yield error(
            "nvfp4-conflict",
            "A recomputed layer first runs without gradients, so Transformer Engine keeps an NVFP4 weight that its "
            "backward pass cannot read. Set recompute=none, and use more nodes or offload_layers.",
        )
    if model.experts and job.config.moe_pad_expert_input_to_capacity:
        tokens = layout.tokens_per_micro_batch(job) // layout.tp
        capacity = ceil(tokens * model.experts_per_token / model.experts * (job.config.moe_expert_capacity_factor or 1))
        if (rows := capacity * layout.ep * layout.etp) % multiple:
            message = f"In nvfp4, an expert's tokens must divide by {multiple}, and each gets {rows}."
            yield error("fp8-shape", f"{message} Change seq_length or micro_batch_size, or use mxfp8.")


def quantised_findings(job: Job, gpu: Gpu, layout: Layout) -> Iterator[Finding]:
    """Checks what depends on the GPU, or on no layout."""
    if not (job.quantised and job.te_layers):
        return
    config, has_experts = job.config, bool(job.model.experts)
    if job.precision in ("fp8", "fp8_current") and not gpu.blackwell_or_newer and not any(shape_errors(job, layout)):
        yield from _row_errors(job, layout, layout.cp, _TRANSPOSED_ROWS)
    if job.precision == "nvfp4" and has_experts and not config.moe_pad_expert_input_to_capacity:
        yield error(
            "nvfp4-conflict",
            "Megatron pads no expert's tokens for NVFP4, so the first uneven routing would end the job. Use mxfp8, or "
            "set token_dropping=true, which changes the training.",
        )
    if job.fp8 and config.first_last_layers_bf16 and layout.cuda_graphs and has_experts and not gpu.blackwell_or_newer:
        message = f"On {gpu.key}, Megatron's graphs of expert layers fail where the first and last layers stay in bf16."
        yield error("cuda-graphs-conflict", f"{message} Set cuda_graphs=false, or use precision=fp8.")
    if job.precision == "fp8_block" and config.fp8_param_gather and layout.fsdp:
        message = "FSDP cannot shard weights that are stored with block scaling."
        yield error("fsdp-companions", f"{message} Set trainer.plugins.fp8_param_gather=False, or fsdp=false.")
