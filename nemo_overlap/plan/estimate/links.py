"""How long a message takes, by the link that its group of ranks has to use."""

from typing import NamedTuple

from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job

# From the NCCL measurements in stas00/ml-engineering 744d01e, network/README.md. They are not fitted.
NVLINK_EFFICIENCY = 0.78  # ring collectives reach 75% to 82% of the quoted rate
NETWORK_EFFICIENCY = 0.9
NVLINK_HOP_S = 4e-6  # all-reduce time at small sizes, over the steps of its ring
NETWORK_HOP_S = 7e-6
# Assumed, since the hardware table has no figures for them. Bytes a second for one GPU, one direction.
PCIE_RATE = 22e9
GRACE_MEMORY_RATE = 180e9


class Group(NamedTuple):
    size: int
    ring_rate: float  # bytes a second; NCCL's rings leave a node through the NICs of all the members on it
    pair_rate: float  # between two members, where they are furthest apart
    near: int  # members that share an NVLink domain or, without NVLink, a node
    near_rate: float
    hop_s: float

    def gather_s(self, whole_bytes: float, calls: float = 1) -> float:
        """Returns the seconds of an all-gather or a reduce-scatter in so many calls. An all-reduce is one of each."""
        return (self.size - 1) * (whole_bytes / (self.size * self.ring_rate) + calls * self.hop_s)

    def send_s(self, sent_bytes: float) -> float:
        return sent_bytes / self.pair_rate + self.hop_s

    def all_to_all_s(self, held_bytes: float) -> float:
        slowest = max((self.near - 1) / self.near_rate, (self.size - self.near) / self.pair_rate)
        return held_bytes / self.size * slowest + (self.size - 1) * self.hop_s


def group(job: Job, gpu: Gpu, size: int, stride: int) -> Group:
    """Returns the links of a group of `size` ranks that are `stride` apart.

    Megatron orders ranks by TP, CP, DP, PP, and for experts by ETP, EP, DP, PP.
    """
    span, reach = size * stride, gpu.nvlink_reach(job.gpus_per_node)
    near_rate = gpu.nvlink_gb_per_s * 1e9 * NVLINK_EFFICIENCY
    if not near_rate or (reach < span and reach < job.gpus_per_node):
        reach, near_rate = job.gpus_per_node, PCIE_RATE
    if size == 1 or _within(job, gpu, span, reach):
        return Group(size, near_rate, near_rate, size, near_rate, NVLINK_HOP_S)
    near = max(1, min(reach // stride, size // 2))
    nic_rate = (job.link_gbps or gpu.link_gbps) * 1e9 / 8 * NETWORK_EFFICIENCY
    return Group(size, min(near_rate, near * nic_rate), min(near_rate, nic_rate), near, near_rate, NETWORK_HOP_S)


def on_nvlink(job: Job, gpu: Gpu, span: int) -> bool:
    """Returns whether every run of `span` consecutive ranks shares an NVLink domain."""
    return bool(gpu.nvlink_gb_per_s) and _within(job, gpu, span, gpu.nvlink_reach(job.gpus_per_node))


def _within(job: Job, gpu: Gpu, span: int, reach: int) -> bool:
    # A span that does not divide the node leaves some group across two nodes, and the others wait for that one.
    return span <= reach and (reach % span == 0 or job.gpus <= reach or gpu.rack_scale)


def has_grace_cpu(gpu: Gpu) -> bool:
    return gpu.key.startswith(("gh", "gb"))


def host_rate(gpu: Gpu) -> float:
    """Returns the bytes a second that a GPU moves to the host's memory."""
    return GRACE_MEMORY_RATE if has_grace_cpu(gpu) else PCIE_RATE


def left_exposed(transfer_s: float, compute_s: float, drag: float) -> float:
    """Returns the seconds that a transfer adds to the compute beside it: its excess, and its drag on that compute."""
    return max(0.0, transfer_s - compute_s) + drag * min(transfer_s, compute_s)
