"""Time that one GPU computes for, on one micro-batch."""

from dataclasses import replace
from typing import NamedTuple

from nemo_overlap.plan.estimate.activations import attention_scores, hidden_state_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.stages import gradient_bytes
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import GPUS, Gpu, relatives
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

KERNEL_S = 5e-6  # a kernel's start and its last, partly filled wave of blocks
ATTENTION_RAMP = 512  # the sequence length at which fused attention reaches half its rate
TILE_REUSE = 2048  # a large matmul reads its operands from memory again after so many rows or columns


class Rates(NamedTuple):
    """The rates that a GPU sustains, in FLOPs or bytes a second."""

    linear: float  # in the job's precision
    bf16: float
    attention: float
    memory: float
    operands: float


def with_rates(gpu: Gpu) -> Gpu:
    """Returns the GPU, with a relative's rates if the table has none for it.

    Borrowed rates are good enough to rank layouts by, though not to quote.
    """
    if gpu.bf16_tflops and gpu.memory_gb_per_s:
        return gpu
    rated = [GPUS[key] for key in relatives(gpu) if key in GPUS and GPUS[key].bf16_tflops]
    like = rated[0] if rated else next(iter(GPUS.values()))
    return replace(gpu, bf16_tflops=like.bf16_tflops, fp8_tflops=like.fp8_tflops, memory_gb_per_s=like.memory_gb_per_s)


def sustained_rates(job: Job, gpu: Gpu, constants: Constants) -> Rates:
    assert gpu.bf16_tflops and gpu.memory_gb_per_s, "callers pass a GPU with rates"
    matmul = {
        (8, 0): constants.matmul_ampere,
        (8, 6): constants.matmul_ampere,
        (10, 0): constants.matmul_blackwell,
        (10, 3): constants.matmul_blackwell_ultra,
    }.get(gpu.capability, constants.matmul_hopper)
    peak, bandwidth = gpu.bf16_tflops * 1e12, gpu.memory_gb_per_s * 1e9
    linear = peak * matmul
    if job.fp8 and gpu.fp8_tflops:
        linear = gpu.fp8_tflops * 1e12 * matmul * constants.fp8_matmul
        if job.precision == "mxfp8":
            linear *= constants.mxfp8_matmul
    operands = bandwidth / constants.operand_exposure
    return Rates(linear, peak * matmul, peak * matmul * constants.attention, bandwidth * constants.memory, operands)


def matmul_s(job: Job, rates: Rates, rows: float, inputs: float, outputs: float, *, fp8: bool) -> float:
    """Returns the mean seconds of a linear layer's three products: forward, input gradient and weight gradient."""
    operand = 1 if fp8 else 2
    weights = inputs * outputs
    traffic = (rows * (inputs + outputs) * (2 * operand + 2) + weights * 2 * (operand + gradient_bytes(job))) / 3
    traffic += 2 * rows * weights * operand / TILE_REUSE
    return 2 * rows * weights / (rates.linear if fp8 else rates.bf16) + traffic / rates.operands


def linears_s(job: Job, layout: Layout, rates: Rates) -> tuple[float, float, float, float]:
    """Returns the seconds of one pass through each of a layer's linears: QKV, projection, and the MLP's two."""
    model, tp, fp8 = job.model, layout.tp, job.fp8
    tokens, hidden = layout.tokens_per_micro_batch(job), model.hidden
    query, key_value = model.heads * model.head_dim / tp, 2 * model.kv_heads * model.head_dim / tp
    mlps, rows, ffn = 1.0, float(tokens), model.ffn / tp
    if model.experts:  # taken to be evenly loaded
        mlps, ffn = model.experts / layout.ep, model.ffn / layout.etp
        rows = tokens / tp * model.experts_per_token * layout.etp / mlps
    return (
        matmul_s(job, rates, tokens, hidden, query + key_value, fp8=fp8),
        matmul_s(job, rates, tokens, query, hidden, fp8=fp8),
        mlps * matmul_s(job, rates, rows, hidden, ffn * (1 + model.gated_mlp), fp8=fp8),
        mlps * matmul_s(job, rates, rows, ffn, hidden, fp8=fp8),
    )


def attention_s(job: Job, layout: Layout, rates: Rates, steps: int) -> tuple[float, float]:
    """Returns the seconds of attention's forward and backward pass, when it is cut into the `steps` of a ring."""
    model = job.model
    queries = layout.tokens_per_micro_batch(job) * model.heads * model.head_dim / layout.tp
    if attention_scores(job, layout):  # whole score matrices, written and read by softmax, dropout and both products
        forward = 4 * queries * job.seq_length / rates.bf16 + 13 * attention_scores(job, layout) / rates.memory
        return forward, 2 * forward
    forward = 2 * queries * (job.seq_length + steps * ATTENTION_RAMP) / rates.attention
    merging = 10 * queries * steps / rates.memory if steps > 1 else 0  # each piece's output into the running one
    return forward + merging, 2.5 * forward + merging  # the backward pass computes the scores again


def reordering_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the seconds of the copies round CP's all-to-all.

    TE copies queries, keys, values and output three times, forward and again backward.
    """
    model = job.model
    traded = 2 * layout.tokens_per_micro_batch(job) * 2 * (model.heads + model.kv_heads) * model.head_dim / layout.tp
    return 2 * 3 * 2 * traded / rates.memory  # a copy reads and writes


def elementwise_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the seconds of everything else in a layer, forward and backward.

    It is bound by memory, and so counted in bytes read and written.
    """
    model, routed = job.model, max(job.model.experts_per_token, 1)
    query, key_value = model.heads * model.head_dim, 2 * model.kv_heads * model.head_dim
    inner = model.ffn * (1 + model.gated_mlp)
    hidden_states = 22  # two norms (2 forward, 3 backward) and two residual sums (3 and 3)
    split = 16 * (query + key_value)  # splitting QKV, and the rotary embedding
    # SwiGLU is one kernel each way. NeMo's squared ReLU is not fused, and GPT's GELU comes with biases and dropout.
    split += routed * model.ffn * (16 if model.gated_mlp else 24)
    if model.experts:
        split += 32 * routed * model.hidden * layout.etp  # sorting tokens by rank and by expert, there and back
    if job.fp8:  # every linear's input and output gradient is read, and written in both orientations
        hidden_states += 8
        split += 4 * (2 * query + key_value + routed * (inner + model.ffn))
    traffic = hidden_states * hidden_state_bytes(job, layout) + split * layout.tokens_per_micro_batch(job) / layout.tp
    return traffic / rates.memory


def kernel_count(job: Job, layout: Layout, context: ContextParallelPlan) -> float:
    """Returns a rough count of one layer's launches, forward and backward."""
    count = 36.0
    if job.fp8:
        count += 16
    if layout.tp > 1:
        count += 10
    if layout.cp > 1:
        count += 12 + 8 * context.ring
        if context.hierarchical:
            count += 12
    if job.model.experts:
        count += 30 + 6 * job.model.experts / layout.ep
    return count


def output_layer_s(job: Job, layout: Layout, rates: Rates, loss_bytes: float) -> tuple[float, float]:
    """Returns the seconds of the output layer with the loss, forward and backward, and of its weight gradient alone.

    That layer never runs in FP8.
    """
    tokens, vocab = layout.tokens_per_micro_batch(job), job.model.vocab / layout.tp
    product = matmul_s(job, rates, tokens, job.model.hidden, vocab, fp8=False)
    return 3 * product + loss_bytes * tokens * vocab / rates.memory, product
