"""Time that one GPU computes for, on one micro-batch."""

from dataclasses import replace
from typing import NamedTuple

from nemo_overlap.plan.estimate.activations import attention_scores, hidden_state_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.stages import gradient_bytes, is_adapted
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import GPUS, Gpu, relatives
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.model import Linear

KERNEL_S = 5e-6  # a kernel's start and its last, partly filled wave of blocks
ATTENTION_RAMP = 512  # the sequence length at which fused attention reaches half its rate
SOFTMAX_COLUMNS = 48  # a score's softmax takes as long as so many columns of a head, so narrow heads run slower
TILE_REUSE = 2048  # a large matmul reads its operands from memory again after so many rows or columns


class Rates(NamedTuple):
    """The rates that a GPU sustains, in FLOPs or bytes a second."""

    linear: float  # in the job's precision
    bf16: float
    attention: float
    memory: float
    operands: float
    idle_outputs: float  # of a matmul's last wave of blocks, which is only partly filled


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
    if job.quantised and gpu.fp8_tflops:  # good enough to rank the layouts of any format by
        linear = gpu.fp8_tflops * 1e12 * matmul * constants.fp8_matmul
        if job.precision == "mxfp8":
            linear *= constants.mxfp8_matmul
    operands = bandwidth / constants.operand_exposure
    attention, memory = peak * matmul * constants.attention, bandwidth * constants.memory
    return Rates(linear, peak * matmul, attention, memory, operands, constants.idle_outputs)


def matmul_s(job: Job, rates: Rates, rows: float, inputs: float, outputs: float, *, fp8: bool) -> float:
    """Returns the mean seconds of a linear layer's three products: forward, input gradient and weight gradient."""
    operand = 1 if fp8 else 2
    weights = inputs * outputs
    traffic = (rows * (inputs + outputs) * (2 * operand + 2) + weights * 2 * (operand + gradient_bytes(job))) / 3
    traffic += 2 * rows * weights * operand / TILE_REUSE
    idle = rates.idle_outputs * (rows + inputs + outputs) / 3  # each product sums over one of the three
    return 2 * (rows * weights + idle) / (rates.linear if fp8 else rates.bf16) + traffic / rates.operands


class Linears(NamedTuple):
    """The seconds of one pass through a layer's linear layers. TP's pairs are a gathering and a scattering one."""

    attention: tuple[float, float]
    mlp: tuple[float, float]  # the dense MLP, or the shared experts
    experts: float

    @property
    def total(self) -> float:
        return sum(self.attention) + sum(self.mlp) + self.experts


def linears_s(job: Job, layout: Layout, rates: Rates) -> Linears:
    model, tp, tokens = job.model, layout.tp, layout.tokens_per_micro_batch(job)

    def linear_s(linear: Linear, rows: float = tokens, ranks: int = tp) -> float:
        if linear.split == "none" and layout.sequence_parallel:
            rows /= tp
        return matmul_s(job, rates, rows, *linear.on_one_of(ranks), fp8=job.quantised)

    *into_attention, projection = map(linear_s, model.attention_linears)
    width = model.shared_ffn if model.experts else model.ffn
    up, down = map(linear_s, model.mlp_linears(width)) if width else (0, 0)
    experts = 0.0
    if model.experts:  # evenly loaded
        local = model.experts / layout.ep
        rows = tokens / tp * model.experts_per_token * layout.etp / local
        experts = local * sum(linear_s(linear, rows, layout.etp) for linear in model.mlp_linears(model.ffn))
    return Linears((sum(into_attention), projection), (up, down), experts)


def adapters_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the seconds of a layer's adapters, forward and backward. They are too thin to be bound by arithmetic."""
    model, elements = job.model, 0.0
    for linear in (*model.attention_linears, *model.mlp_linears(model.ffn * max(model.experts_per_token, 1))):
        if is_adapted(job, linear.name):
            inputs, outputs = linear.on_one_of(layout.tp)
            elements += 6 * inputs + 10 * outputs  # three products on each, the scaling and the sums
    return 2 * layout.tokens_per_micro_batch(job) * elements / rates.memory


def attention_s(job: Job, layout: Layout, rates: Rates, steps: int) -> tuple[float, float]:
    """Returns the seconds of attention's forward and backward pass, when it is cut into the `steps` of a ring."""
    model = job.model
    width = (model.query_width + model.output_width) / 2
    queries = layout.tokens_per_micro_batch(job) * width / layout.tp
    if attention_scores(job, layout):  # whole score matrices, written and read by softmax, dropout and both products
        forward = 4 * queries * job.seq_length / rates.bf16 + 13 * attention_scores(job, layout) / rates.memory
        return forward, 2 * forward
    softmax = (1 + SOFTMAX_COLUMNS * model.heads / width) / (1 + SOFTMAX_COLUMNS / 128)  # the rate is for heads of 128
    forward = 2 * queries * (2 * model.mean_keys(job.seq_length) + steps * ATTENTION_RAMP) * softmax / rates.attention
    merging = 10 * queries * steps / rates.memory if steps > 1 else 0  # each piece's output into the running one
    return forward + merging, 2.5 * forward + merging  # the backward pass computes the scores again


def reordering_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the seconds of the copies round CP's all-to-all.

    TE copies queries, keys, values and output three times, forward and again backward.
    """
    model = job.model
    width = model.query_width + model.key_value_width + model.output_width
    traded = 2 * layout.tokens_per_micro_batch(job) * width / layout.tp
    return 2 * 3 * 2 * traded / rates.memory  # a copy reads and writes


def elementwise_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the seconds of everything else in a layer, forward and backward.

    It is bound by memory, and so counted in bytes read and written.
    """
    model, query, key_value = job.model, job.model.query_width, job.model.key_value_width
    hidden_states = 22  # two norms (2 forward, 3 backward) and two residual sums (3 and 3)
    split = 16 * (query + key_value)  # splitting QKV, and the rotary embedding
    if job.config.qk_layernorm and not model.kv_rank:
        split += 10 * (query + key_value // 2)
    split += (model.shared_ffn if model.experts else model.ffn) * _activation_bytes(job)
    if job.quantised:  # every linear's input and output gradient is read, and written in both orientations
        hidden_states += 8
        split += 4 * (query + key_value + model.output_width)
    traffic = hidden_states * hidden_state_bytes(job, layout) + split * layout.tokens_per_micro_batch(job) / layout.tp
    return traffic / rates.memory


def _activation_bytes(job: Job) -> int:
    """Counts the traffic between an MLP's two linear layers, for each column of its width."""
    # SwiGLU is one kernel each way. NeMo's squared ReLU is not fused, and GPT's GELU comes with biases and dropout.
    gated = job.model.gated_mlp
    return (16 if gated else 24) + (4 * (2 + gated) if job.quantised else 0)


def mlp_elementwise_s(job: Job, layout: Layout, rates: Rates) -> float:
    """Returns the part of `elementwise_s` that lies between a dense MLP's linear layers."""
    return layout.tokens_per_micro_batch(job) * job.model.ffn * _activation_bytes(job) / layout.tp / rates.memory


def expert_elementwise_s(job: Job, layout: Layout, rates: Rates, sorting_bytes: float) -> tuple[float, float]:
    """Returns the seconds of the experts' activation function, and of sorting tokens to them and back."""
    model = job.model
    routed = layout.tokens_per_micro_batch(job) * model.experts_per_token / layout.tp
    sorting = model.hidden * layout.etp * (sorting_bytes + (8 if job.quantised else 0))
    return routed * model.ffn * _activation_bytes(job) / rates.memory, routed * sorting / rates.memory


def kernel_count(job: Job, layout: Layout, context: ContextParallelPlan) -> float:
    """Returns a rough count of one layer's launches, forward and backward, without those of its routed experts."""
    model, count = job.model, 36.0
    if job.quantised:
        count += 16
    if layout.tp > 1:
        count += 10
    if layout.cp > 1:
        count += 12 + 8 * context.ring
        if context.hierarchical:
            count += 12
    if model.kv_rank:
        count += 24
    if model.shared_ffn:
        count += 10
    return count + 10 * len(job.adapted_linears or ())


def output_layer_s(job: Job, layout: Layout, rates: Rates, loss_bytes: float) -> tuple[float, float]:
    """Returns the seconds of the output layer with the loss, forward and backward, and of its weight gradient alone.

    That layer never runs in FP8.
    """
    tokens, vocab = layout.tokens_per_micro_batch(job), job.model.vocab / layout.tp
    product = matmul_s(job, rates, tokens, job.model.hidden, vocab, fp8=False)
    whole = (2 if job.adapters else 3) * product + loss_bytes * tokens * vocab / rates.memory
    return whole * (1 + job.model.prediction_layers), product
