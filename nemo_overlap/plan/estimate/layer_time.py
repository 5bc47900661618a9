"""One micro-batch through one layer, with the communication inside it: TP, CP and EP."""

from typing import NamedTuple

from nemo_overlap.plan.estimate import kernels
from nemo_overlap.plan.estimate.activations import hidden_state_bytes
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.expert_time import ExpertTime, expert_time
from nemo_overlap.plan.estimate.links import group, has_grace_cpu, left_exposed
from nemo_overlap.plan.estimate.stages import recomputes
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

_FORWARD_SHARE = 0.4  # of the kernels that are bound by memory


class Traffic(NamedTuple):
    """The seconds of one kind of communication in a layer, forward and backward together."""

    total: float = 0
    exposed: float = 0
    forward_total: float = 0  # what recomputing the layer repeats
    forward_exposed: float = 0


class LayerTime(NamedTuple):
    """The seconds that one micro-batch spends in one layer.

    The pipeline, data parallelism, full recompute and offload have no bearing on any of them.
    """

    compute: float
    forward_compute: float
    launch: float  # the GPU waits for the host
    traffic: dict[str, Traffic]
    forward: float  # all told
    whole: float
    output_layer: float
    output_weight_gradient: float
    hidden_by_ep_overlap: float = 0  # of `whole`, where another micro-batch runs beside this one
    lost_to_ep_overlap: float = 0  # in every micro-batch, because TP's and CP's collectives then start in any order

    @property
    def backward(self) -> float:
        return self.whole - self.forward


def layer_time(
    job: Job,
    gpu: Gpu,
    layout: Layout,
    tp_overlap: bool,
    constants: Constants,
    context: ContextParallelPlan | None = None,
) -> LayerTime:
    """Times the mean layer, where some have experts and others do not."""
    context = context or ContextParallelPlan(layout.cp)
    usual = _time_of_one_kind(job, gpu, layout, tp_overlap, constants, context)
    if not job.model.dense_layers:
        return usual
    dense = _time_of_one_kind(job.all_dense, gpu, layout, tp_overlap, constants, context)
    share = job.model.dense_layers / job.model.layers

    def mean(of_usual: float, of_dense: float) -> float:
        return of_usual + share * (of_dense - of_usual)

    return usual._replace(
        compute=mean(usual.compute, dense.compute),
        forward_compute=mean(usual.forward_compute, dense.forward_compute),
        launch=mean(usual.launch, dense.launch),
        traffic={name: Traffic(*map(mean, kind, dense.traffic[name])) for name, kind in usual.traffic.items()},
        forward=mean(usual.forward, dense.forward),
        whole=mean(usual.whole, dense.whole),
        hidden_by_ep_overlap=mean(usual.hidden_by_ep_overlap, 0),
    )


def _time_of_one_kind(
    job: Job, gpu: Gpu, layout: Layout, tp_overlap: bool, constants: Constants, context: ContextParallelPlan
) -> LayerTime:
    rates = kernels.sustained_rates(job, gpu, constants)
    linears, experts = kernels.linears_s(job, layout, rates), expert_time(job, gpu, layout, rates, constants)
    linears = linears._replace(experts=linears.experts * experts.load)
    attention = kernels.attention_s(job, layout, rates, context.ring)
    count = kernels.kernel_count(job, layout, context)
    rest = kernels.elementwise_s(job, layout, rates) + experts.activation + experts.sorting
    rest += (count + experts.kernels) * kernels.KERNEL_S
    if context.ulysses > 1:
        rest += kernels.reordering_s(job, layout, rates)
    if job.adapters:
        rest += kernels.adapters_s(job, layout, rates)
    forward = linears.total + attention[0] + _FORWARD_SHARE * rest
    products = 2 if job.adapters else 3  # a frozen weight has no gradient
    compute = products * linears.total + sum(attention) + rest
    if layout.recompute == "selective":
        compute += _recomputed_modules_s(job, layout, rates, linears, attention[0], experts)
    traffic = {
        "tp": _tensor_traffic(job, gpu, layout, linears, tp_overlap, constants),
        "cp": _context_traffic(job, gpu, layout, context, attention, constants.drag),
        "ep": _expert_traffic(layout, experts.exchange),
    }
    busy = compute + sum(kind.exposed for kind in traffic.values())
    launch_s = constants.grace_launch_s if has_grace_cpu(gpu) else constants.launch_s
    # Without a capacity the experts' shapes change from step to step, so no graph holds their kernels.
    graphs_experts = layout.cuda_graphs and job.config.moe_pad_expert_input_to_capacity
    host = launch_s * ((0 if layout.cuda_graphs else count) + (0 if graphs_experts else experts.host))
    launch = max(0.0, _with_host(busy, host) - busy)
    forward_whole = forward + sum(kind.forward_exposed for kind in traffic.values()) + launch / 2
    output = kernels.output_layer_s(job, layout, rates, constants.loss_bytes)
    exchange = traffic["ep"].total
    beside = _with_host(busy - exchange + left_exposed(exchange, compute, constants.tp_drag), host)
    unordered = (
        0 if gpu.blackwell_or_newer else sum(traffic[kind].total - traffic[kind].exposed for kind in ("tp", "cp"))
    )
    whole = busy + launch
    return LayerTime(compute, forward, launch, traffic, forward_whole, whole, *output, whole - beside, unordered)


def _with_host(busy_s: float, host_s: float) -> float:
    """A soft maximum: runs of short kernels starve the GPU before the layer as a whole is bound by the host."""
    return float((busy_s**4 + host_s**4) ** (1 / 4))


def _recomputed_modules_s(
    job: Job, layout: Layout, rates: kernels.Rates, linears: kernels.Linears, attention_s: float, experts: ExpertTime
) -> float:
    model, mlp = job.model, sum(linears.mlp)
    own_norms = bool(model.experts) + bool(model.kv_rank)
    forward_s = {
        "core_attn": attention_s,
        "layernorm": own_norms * 2 * hidden_state_bytes(job, layout) / rates.memory,
        "mla_up_proj": linears.attention[0] if model.kv_rank else 0,
    }
    if not model.experts:
        forward_s["mlp"] = mlp + _FORWARD_SHARE * kernels.mlp_elementwise_s(job, layout, rates)
    elif recomputes(layout, "moe"):
        forward_s["moe"] = mlp + linears.experts + _FORWARD_SHARE * (experts.activation + experts.sorting)
    else:
        forward_s |= {"shared_experts": mlp, "moe_act": _FORWARD_SHARE * experts.activation}
    return sum(seconds for module, seconds in forward_s.items() if recomputes(layout, module))


def _tensor_traffic(
    job: Job, gpu: Gpu, layout: Layout, linears: kernels.Linears, overlap: bool, constants: Constants
) -> Traffic:
    if layout.tp == 1:
        return Traffic()
    ring, drag = group(job, gpu, layout.tp, 1), constants.tp_drag
    elements = layout.tokens_per_micro_batch(job) * job.model.hidden
    scatter = ring.gather_s(2 * elements)
    gather = ring.gather_s(elements) if job.quantised and layout.sequence_parallel else scatter
    blocks = [block for block in (linears.attention, linears.mlp) if any(block)]
    backward_total = backward = forward = 0.0
    if recomputes(layout, "mlp") and not job.model.experts:  # its forward pass is repeated, and exchanges as much
        backward_total = gather + scatter
        hides = overlap and layout.sequence_parallel
        backward = sum(map(left_exposed, (gather, scatter), linears.mlp, (drag, drag))) if hides else backward_total
    for column, row in blocks:
        if not layout.sequence_parallel:  # an all-reduce each way; the second runs beside the weight gradient
            forward += 2 * scatter
            backward += left_exposed(2 * scatter, column, drag)
            backward_total += 2 * scatter
            continue
        # Userbuffers or not, the column layer gathers its input again and scatters its gradient beside a product.
        backward += left_exposed(gather, column, drag) + left_exposed(scatter, column, drag)
        backward_total += 2 * gather + scatter
        if overlap:
            forward += left_exposed(gather, column, drag) + left_exposed(scatter, row, drag)
            backward += left_exposed(gather, row, drag)
        else:
            forward += gather + scatter
            backward += gather
    forward_total = len(blocks) * (gather + scatter)
    return Traffic(forward_total + backward_total, forward + backward, forward_total, forward)


def _context_traffic(
    job: Job, gpu: Gpu, layout: Layout, context: ContextParallelPlan, attention: tuple[float, float], drag: float
) -> Traffic:
    if layout.cp == 1:
        return Traffic()
    model = job.model
    column_bytes = 2 * layout.tokens_per_micro_batch(job) / layout.tp
    traded = (model.query_width + model.key_value_width + model.output_width) * column_bytes
    exchange = group(job, gpu, context.ulysses, layout.tp).all_to_all_s(traded)
    if context.ring == 1:
        return _blocking(exchange)

    # After the all-to-all a block has more tokens and fewer heads, and so the same bytes.
    block, stride = model.key_value_width * column_bytes, layout.tp * context.ulysses
    far = group(job, gpu, context.ring, stride).send_s(block)
    near = group(job, gpu, context.window, stride).send_s(block)
    width, windows = context.window, context.ring // context.window  # a plain ring has windows of one
    gradient = 2 if context.own_attention else 1  # ours sends gradients in fp32
    forward_step, backward_step = (pass_s / context.ring for pass_s in attention)

    # A block has a whole window's steps to reach the next window; its gradient, which is ready last, only one.
    near_sends, far_sends = windows * (width - 1), windows - 1
    forward = near_sends * left_exposed(near, forward_step, drag)
    forward += far_sends * left_exposed(far, width * forward_step, drag)
    backward = near_sends * left_exposed((1 + gradient) * near, backward_step, drag)
    backward += far_sends * max(
        left_exposed((1 + gradient) * far, width * backward_step, drag),
        left_exposed(gradient * far, backward_step, drag),
    )
    sends, home = near_sends * near + far_sends * far, gradient * far  # nothing hides the gradients' last step
    total = 2 * exchange + (2 + gradient) * sends + home
    return Traffic(total, 2 * exchange + forward + backward + home, exchange + sends, exchange + forward)


def _expert_traffic(layout: Layout, exchange_s: float) -> Traffic:
    """Returns the time that tokens take to their experts and back. Only another micro-batch can hide it."""
    forward = exchange_s / 2
    total = exchange_s + (forward if recomputes(layout, "moe") else 0)
    return Traffic(total, total, forward, forward)


def _blocking(each_way_s: float) -> Traffic:
    return Traffic(2 * each_way_s, 2 * each_way_s, each_way_s, each_way_s)
