"""One micro-batch through a layer's routed experts: the way there, their work, and the way back."""

from math import log2
from typing import NamedTuple

from nemo_overlap.plan.estimate import kernels
from nemo_overlap.plan.estimate.constants import Constants
from nemo_overlap.plan.estimate.links import group
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

_GEMMS = 6  # for each expert: two linear layers, with three products each
_ROUTING_KERNELS = 30
# Megatron adds each expert's bias in plain torch: a product, a sum, a concatenation and their gradients.
_BIAS_KERNELS, _BIAS_BYTES = 8, 34


class ExpertTime(NamedTuple):
    """Seconds on the busiest rank, forward and backward together."""

    load: float = 1  # that rank's tokens, over the mean
    activation: float = 0
    sorting: float = 0
    exchange: float = 0
    kernels: float = 0
    host: float = 0  # to launch them


def expert_time(job: Job, gpu: Gpu, layout: Layout, rates: kernels.Rates, constants: Constants) -> ExpertTime:
    model = job.model
    if not model.experts:
        return ExpertTime()
    fused = job.config.moe_token_dispatcher_type == "flex"  # DeepEP sorts as it sends
    load = 1 + constants.imbalance * log2(layout.ep) ** 0.5 if _is_uneven(job) else 1
    sorting_bytes = constants.sorting_bytes * (0.5 if fused else 1)
    local = model.experts / layout.ep
    singly = _BIAS_KERNELS * local if job.config.add_bias_linear else 0
    if job.config.add_bias_linear:
        sorting_bytes += _BIAS_BYTES
    activation, sorting = kernels.expert_elementwise_s(job, layout, rates, sorting_bytes)
    exchange = 4 * load * _one_way_s(job, gpu, layout, fused) / constants.all_to_all
    gemms = _GEMMS * local
    host = constants.routing_launches + gemms * constants.grouped_launch + singly / 3
    return ExpertTime(load, load * activation, load * sorting, exchange, _ROUTING_KERNELS + gemms + singly, host)


def _is_uneven(job: Job) -> bool:
    """Real text prefers some experts. Random tokens are taken not to, and a capacity caps what any expert gets."""
    config = job.config
    return not (job.synthetic_data or config.moe_pad_expert_input_to_capacity or config.moe_router_force_load_balancing)


def _one_way_s(job: Job, gpu: Gpu, layout: Layout, fused: bool) -> float:
    model, ranks = job.model, group(job, gpu, layout.ep, layout.etp)
    tokens = 2 * layout.tokens_per_micro_batch(job) / layout.tp * model.hidden
    routed = tokens * model.experts_per_token
    split_experts = group(job, gpu, layout.etp, 1).gather_s(routed * layout.etp)
    if not fused:
        return ranks.all_to_all_s(routed) + split_experts

    def copies(places: float) -> float:
        """Counts the other places that a token goes to. It goes to each only once, for all its experts there."""
        return (places - 1) * (1 - (1 - 1 / places) ** model.experts_per_token)

    across, within = copies(ranks.size / ranks.near) / ranks.pair_rate, copies(ranks.size) / ranks.near_rate
    return tokens * max(across, within) + ranks.near * ranks.hop_s + split_experts
