"""The GPUs that we know, and what else a plan needs to know about a node. Sources: docs/hardware.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.parsing.values import word
from nemo_overlap.plan.records.gpu_names import hint, normal
from nemo_overlap.plan.records.site_network import SiteNetwork

Precision = Literal["bf16", "fp16", "fp8", "fp8_current", "fp8_block", "mxfp8", "nvfp4", "fp32"]
FP8: tuple[Precision, ...] = ("fp8", "fp8_current", "fp8_block", "mxfp8")
_OLDEST_CAPABILITY: dict[Precision, tuple[int, int]] = {
    "bf16": (8, 0),
    "fp8": (8, 9),
    "fp8_current": (8, 9),
    "fp8_block": (9, 0),
    "mxfp8": (10, 0),
    "nvfp4": (10, 0),
}
_NO_BLOCKS_FROM = (12, 0)  # Transformer Engine 2.9 to 2.18 refuse MXFP8 there, and lack kernels that the others need
_BRIDGE_GB_PER_S = 300  # assumed: that of H100 NVL


@dataclass(frozen=True)
class Gpu:
    key: str
    capability: tuple[int, int]
    memory_gib: float
    # Dense peaks. None where there is no figure to quote; such a GPU gets no time estimate.
    bf16_tflops: float | None
    fp8_tflops: float | None
    memory_gb_per_s: float | None
    nvlink_gb_per_s: float = 0  # one GPU, one direction
    nvlink_domain: int = 1  # GPUs that reach each other over NVLink
    gpus_per_node: int = 8
    link_gbps: float = 400  # network, gigabits a second for each GPU
    multicast: bool = False
    like: str | None = None  # whose published values stand in where this GPU has none
    names: tuple[str, ...] = ()  # as the driver prints them, without "NVIDIA "
    bridges: bool = False  # NVLink comes from optional bridges, so only the node knows its domain

    @property
    def blackwell_or_newer(self) -> bool:
        return self.capability >= (10, 0)

    @property
    def rack_scale(self) -> bool:
        """Whether NVLink reaches beyond the node."""
        return self.nvlink_domain > self.gpus_per_node

    def supports(self, precision: Precision) -> bool:
        if precision in ("fp8_block", "mxfp8", "nvfp4") and self.capability >= _NO_BLOCKS_FROM:
            return False
        oldest = _OLDEST_CAPABILITY.get(precision, (0, 0))
        return self.capability >= oldest or (self is CPU and precision == "bf16")

    def nvlink_reach(self, ranks_per_node: int) -> int:
        """Counts the consecutive ranks that share an NVLink domain."""
        return self.nvlink_domain if self.rack_scale else min(self.nvlink_domain, ranks_per_node)


# fmt: off
_TABLE = (
    # The order is the order of preference where no GPU is named.
    Gpu("h100", (9, 0), 79.6, 989, 1979, 3350, 450, 8, multicast=True, names=("H100 80GB HBM3", "H100 SXM")),
    Gpu("h200", (9, 0), 140.4, 989, 1979, 4800, 450, 8, multicast=True, like="h100"),
    Gpu("b200", (10, 0), 179.1, 2250, 4500, 7700, 900, 8, multicast=True),
    Gpu("gb200", (10, 0), 185.0, 2450, 4900, 8000, 900, 72, gpus_per_node=4, multicast=True, like="b200"),
    Gpu("b300", (10, 3), 268.6, 2250, 4500, 7700, 900, 8, link_gbps=800, multicast=True, like="b200",
        names=("B300 SXM6 AC",)),
    Gpu("gb300", (10, 3), 277.5, 2450, 4900, 8000, 900, 72, gpus_per_node=4, link_gbps=800, multicast=True,
        like="gb200"),
    Gpu("a100", (8, 0), 79.2, 312, None, 2040, 300, 8, link_gbps=200, like="h100",
        names=("A100-SXM4-80GB", "PG509-210", "PG506-232")),
    Gpu("a100-40gb", (8, 0), 40.0, 312, None, 1550, 300, 8, link_gbps=200, like="a100",
        names=("A100-SXM4-40GB", "A100-PG509-200")),
    Gpu("a100-pcie", (8, 0), 79.2, 312, None, 1940, link_gbps=100, like="a100", bridges=True,
        names=("A100 80GB PCIe", "A800 80GB PCIe", "A800 80GB PCIe LC")),
    Gpu("a100-pcie-40gb", (8, 0), 40.0, 312, None, 1550, link_gbps=100, like="a100", bridges=True,
        names=("A800 40GB Active",)),
    Gpu("h100-pcie", (9, 0), 79.1, 756, 1513, 2000, link_gbps=100, like="h100", bridges=True, names=("H800 PCIe",)),
    Gpu("h100-nvl", (9, 0), 93.6, 835, 1670, 3900, 300, 2, link_gbps=100, like="h100", bridges=True,
        names=("H800 NVL",)),
    Gpu("h800", (9, 0), 79.1, 989, 1979, 3350, 200, 8, multicast=True, like="h100"),
    Gpu("h20", (9, 0), 95.0, 148, 296, 4000, 450, 8, multicast=True, like="h100", names=("H20 NVL16",)),
    Gpu("gh200", (9, 0), 95.6, 989, 1979, 4000, 450, 4, gpus_per_node=4, link_gbps=200, like="h100",
        names=("GH200 120GB", "GH200 480GB")),
    Gpu("gh200-144gb", (9, 0), 140.4, 989, 1979, 4800, 450, 4, gpus_per_node=4, link_gbps=200, like="h100",
        names=("GH200 144G HBM3e",)),
    Gpu("l40s", (8, 9), 45.0, 362, 733, 864, link_gbps=100, like="h100"),
    Gpu("rtx-pro-6000", (12, 0), 95.0, None, None, None, link_gbps=100, like="h100",
        names=tuple(f"RTX PRO 6000 Blackwell {e} Edition" for e in ("Server", "Workstation", "Max-Q Workstation"))),
    # Most figures from here on are assumed; docs/hardware.md says which.
    Gpu("h200-nvl", (9, 0), 140.4, 835, 1670, 4800, 450, 2, link_gbps=100, like="h200", bridges=True),
    Gpu("h20-3e", (9, 0), 140.4, 148, 296, 4800, 450, 8, multicast=True, like="h20"),
    Gpu("a800", (8, 0), 79.2, 312, None, 2040, 200, 8, link_gbps=200, like="a100", names=("A800-SXM4-80GB",)),
    Gpu("a800-40gb", (8, 0), 40.0, 312, None, 1550, 200, 8, link_gbps=200, like="a100-40gb", names=("A800-SXM4-40GB",)),
    Gpu("a100-64gb", (8, 0), 63.4, None, None, None, 300, 4, gpus_per_node=4, link_gbps=100, like="a100",
        names=("A100-SXM-64GB",)),
    Gpu("l40", (8, 9), 45.0, 181, 362, 864, link_gbps=100, like="l40s"),
    Gpu("l20", (8, 9), 45.0, None, None, None, link_gbps=100, like="l40"),
    Gpu("a40", (8, 6), 45.0, None, None, None, link_gbps=100, like="a100-pcie-40gb", bridges=True),
    Gpu("a30", (8, 0), 24.0, None, None, None, link_gbps=100, like="a100-pcie-40gb", bridges=True),
)
# fmt: on
GPUS = {gpu.key: gpu for gpu in _TABLE}

CPU = Gpu("cpu", (0, 0), 0, None, None, None, link_gbps=10)
"""What a rehearsal runs on."""


# Whole names only: H20 is a prefix of H200, which is inside GH200.
_BY_NAME = {normal(name): gpu for gpu in _TABLE for name in (gpu.key, *gpu.names)}


def gpu_named(name: str) -> Gpu:
    """Returns the row for a key or a driver's name, in any letter case."""
    if gpu := _BY_NAME.get(normal(name)):
        return gpu
    meant = hint(name, {known: gpu.key for known, gpu in _BY_NAME.items()})
    way_out = "Any other GPU trains with gpu=auto, and explain takes it as --hardware; preflight cannot emulate it."
    raise JobError(error("unknown-gpu", f"{name!r} is no GPU that we know. {meant} {way_out}"))


def gpu_key(value: Any) -> str:
    """Parses the key `gpu`."""
    return "auto" if word(value) == "auto" else gpu_named(word(value)).key


def identify(name: str, capability: tuple[int, int], memory_mib: int, nvlink_domain: int | None = None) -> Gpu:
    """Returns the row for what a driver reported. A card that is not listed gets one that claims no peak.

    `nvlink_domain` is the one seen inside the node, and None where the driver was not asked or did not say.
    """
    listed, memory_gib = _BY_NAME.get(normal(name)), memory_mib / 1024
    # torch reports up to 730 MiB less than NVML, and a GDDR card gains a fifteenth when its ECC is off.
    if listed and 0.99 * listed.memory_gib - 1 <= memory_gib <= 1.1 * listed.memory_gib:
        return _with_nvlink(listed, nvlink_domain) if listed.bridges else listed
    # Whole GiB, and no size in the key, so that nodes which differ by a few MiB still reach one plan.
    gpu = Gpu(normal(name), capability, round(memory_gib), None, None, None, like=_generation(capability))
    if listed:
        key = f"{listed.key}-{'less' if memory_gib < listed.memory_gib else 'more'}-memory"
        unrated = replace(listed, bf16_tflops=None, fp8_tflops=None, memory_gb_per_s=None, names=())
        gpu = replace(unrated, key=key, capability=capability, memory_gib=gpu.memory_gib, like=listed.key)
    return gpu if gpu.rack_scale else _with_nvlink(gpu, nvlink_domain)


def _generation(capability: tuple[int, int]) -> str:
    if capability[0] == 12:  # Blackwell by name, but without the data-centre cards' kernels
        return "rtx-pro-6000"
    return "b200" if capability >= (10, 0) else "h100" if capability >= (8, 9) else "a100"


def _with_nvlink(gpu: Gpu, domain: int | None) -> Gpu:
    if domain is None:
        return gpu
    if domain == 1:
        return replace(gpu, nvlink_gb_per_s=0, nvlink_domain=1, multicast=False)
    # The rate is assumed. One counted from the active links would split a job's plan whenever a link is down.
    rates = (_BRIDGE_GB_PER_S if gpu.bridges else GPUS[key].nvlink_gb_per_s for key in relatives(gpu)[1:])
    return replace(
        gpu,
        nvlink_gb_per_s=gpu.nvlink_gb_per_s or next(rate for rate in rates if rate),
        nvlink_domain=domain,
        gpus_per_node=max(gpu.gpus_per_node, domain),  # a larger domain than the node would mean a rack
        multicast=gpu.multicast and domain >= gpu.nvlink_domain,  # a smaller board may have no switch
    )


def relatives(gpu: Gpu) -> list[str]:
    """Returns the keys of this GPU and of those that stand in for it, nearest first."""
    return [gpu.key, *(relatives(GPUS[gpu.like]) if gpu.like else [])]


@dataclass(frozen=True)
class Hardware:
    """A node. The defaults describe NVIDIA's container, which is what a login node assumes."""

    gpu: Gpu
    transformer_engine: bool = True
    te_version: tuple[int, int] | None = None  # None until a process has imported it
    apex: bool = True
    torch_version: tuple[int, int] | None = None
    split_tp_group: str | None = None  # the nodes of a TP group that turned out not to share an NVLink fabric
    inherited_env: Mapping[str, str] = field(default_factory=dict)
    network: SiteNetwork = field(default_factory=SiteNetwork)
    libraries: Mapping[str, str] = field(default_factory=dict)  # their versions, where a tuned file needs them
