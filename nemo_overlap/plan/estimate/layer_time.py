"""One micro-batch through one layer, with the communication inside it: TP, CP and EP."""

from typing import NamedTuple

from nemo_overlap.plan.estimate import kernels
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.links import group, has_grace_cpu, left_exposed
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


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


def layer_time(
    job: Job,
    gpu: Gpu,
    layout: Layout,
    tp_overlap: bool,
    constants: Constants,
    context: ContextParallelPlan | None = None,
) -> LayerTime:
    context = context or ContextParallelPlan(layout.cp)
    rates = kernels.sustained_rates(job, gpu, constants)
    linears = kernels.linears_s(job, layout, rates)
    attention = kernels.attention_s(job, layout, rates, context.ring)
    count = kernels.kernel_count(job, layout, context)
    rest = kernels.elementwise_s(job, layout, rates) + count * kernels.KERNEL_S
    if context.ulysses > 1:
        rest += kernels.reordering_s(job, layout, rates)
    forward = sum(linears) + attention[0] + 0.4 * rest
    compute = 3 * sum(linears) + sum(attention) + rest
    if layout.recompute == "selective":
        compute += attention[0]
    traffic = {
        "tp": _tensor_traffic(job, gpu, layout, linears, tp_overlap, constants),
        "cp": _context_traffic(job, gpu, layout, context, attention, constants.drag),
        "ep": _expert_traffic(job, gpu, layout),
    }
    busy = compute + sum(kind.exposed for kind in traffic.values())
    launch_s = constants.grace_launch_s if has_grace_cpu(gpu) else constants.launch_s
    host = 0 if layout.cuda_graphs else count * launch_s
    # A soft maximum: runs of short kernels starve the GPU before the layer as a whole is bound by the host.
    whole = (busy**4 + host**4) ** (1 / 4)
    launch = max(0.0, whole - busy)
    forward_whole = forward + sum(kind.forward_exposed for kind in traffic.values()) + launch / 2
    output = kernels.output_layer_s(job, layout, rates, constants.loss_bytes)
    return LayerTime(compute, forward, launch, traffic, forward_whole, busy + launch, *output)


def _tensor_traffic(
    job: Job, gpu: Gpu, layout: Layout, linears: tuple[float, ...], overlap: bool, constants: Constants
) -> Traffic:
    if layout.tp == 1:
        return Traffic()
    ring, drag = group(job, gpu, layout.tp, 1), constants.tp_drag
    elements = layout.tokens_per_micro_batch(job) * job.model.hidden
    scatter = ring.gather_s(2 * elements)
    gather = ring.gather_s(elements) if job.fp8 and layout.sequence_parallel else scatter
    blocks = [linears[:2]] if job.model.experts else [linears[:2], linears[2:]]
    backward_total = backward = forward = 0.0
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
    head_bytes = 2 * layout.tokens_per_micro_batch(job) * model.head_dim / layout.tp
    exchange = group(job, gpu, context.ulysses, layout.tp).all_to_all_s(2 * (model.heads + model.kv_heads) * head_bytes)
    if context.ring == 1:
        return _blocking(exchange)

    # After the all-to-all a block has more tokens and fewer heads, and so the same bytes.
    block, stride = 2 * model.kv_heads * head_bytes, layout.tp * context.ulysses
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


def _expert_traffic(job: Job, gpu: Gpu, layout: Layout) -> Traffic:
    """Returns the time that tokens take to their experts and back.

    With ETP they are gathered and scattered too. NeMo hides none of it.
    """
    model = job.model
    if not model.experts:
        return Traffic()
    routed = 2 * layout.tokens_per_micro_batch(job) / layout.tp * model.experts_per_token * model.hidden
    exchange = group(job, gpu, layout.ep, layout.etp).all_to_all_s(routed)
    return _blocking(2 * (exchange + group(job, gpu, layout.etp, 1).gather_s(routed * layout.etp)))


def _blocking(each_way_s: float) -> Traffic:
    return Traffic(2 * each_way_s, 2 * each_way_s, each_way_s, each_way_s)
