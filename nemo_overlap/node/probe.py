"""Asks the driver, through NVML, which GPUs this node has. That creates no CUDA context and reads no CUDA variable."""

import ctypes
import os
import re
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.plan.parsing.values import count, expand_spans, positive, spans, text, word
from nemo_overlap.plan.records.hardware import Gpu, identify
from nemo_overlap.plan.records.job import Job

TIMEOUT_S = 60.0
INFINIBAND = Path("/sys/class/infiniband")
_PARTITIONED = "a GPU is partitioned (MIG), and its parts cannot use NCCL together. Use whole GPUs."
_MASK_WORDS = 128  # of 64 bits; Linux has at most 8,192 CPUs
_T = TypeVar("_T")


@dataclass(frozen=True)
class Nearest:
    """The CPUs and NUMA nodes closest to one GPU. Each is empty where the driver does not say."""

    cpus: tuple[int, ...] = ()
    memory_nodes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Probe:
    name: str
    capability: tuple[int, int]
    memory_mib: int
    count: int
    fabric: str | None = None  # equal on nodes that NVLink joins
    nics: dict[str, float] = field(default_factory=dict)  # Gb/s of each active RDMA port
    nearest: tuple[Nearest, ...] = ()  # for each visible GPU, in the order in which CUDA numbers them

    @property
    def gpu(self) -> Gpu:
        return identify(self.name, self.capability, self.memory_mib)

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "gpu": self.gpu.key, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Probe":
        values = {word(name): value for name, value in stored.items()}
        name = "format"

        def read(key: str, parse: Callable[[Any], _T]) -> _T:
            nonlocal name
            name = key
            return parse(values[key])

        try:
            if read("format", count(1, 10**6)) != 1:
                raise ValueError("is from a newer nemo-overlap; upgrade this one")
            values = {"fabric": None, "nics": {}, "nearest": ()} | values
            return cls(
                read("name", text).strip(),
                read("capability", _capability),
                read("memory_mib", count(1024, 2**30)),
                read("count", count(1, 1024)),
                read("fabric", lambda fabric: fabric and text(fabric)),
                read("nics", lambda nics: {str(nic): positive(rate) for nic, rate in dict(nics or {}).items()}),
                read("nearest", _read_nearest),
            )
        except (KeyError, TypeError, ValueError) as problem:
            cause = "is missing" if isinstance(problem, KeyError) else f"({reprlib.repr(values[name])}) {problem}"
            message = f"In the hardware file, {name} {cause}. `nemo-overlap probe --json` on a node writes a good one."
            raise JobError(error("bad-file", message)) from None


def _capability(value: Any) -> tuple[int, int]:
    parts = value if isinstance(value, list | tuple) else word(value).split(".")
    if len(parts) != 2:
        raise ValueError("must be a major and a minor number, such as [9, 0]")
    return count(1, 99)(parts[0]), count(0, 99)(parts[1])


def _read_nearest(entries: Any) -> tuple[Nearest, ...]:
    def numbers(value: Any) -> tuple[int, ...]:
        return () if value in (None, "", [], ()) else tuple(expand_spans(spans(value)))

    if not isinstance(entries or (), list | tuple) or not all(isinstance(entry, dict) for entry in entries or ()):
        raise ValueError("must be a list with the cpus and memory_nodes of each GPU")
    return tuple(Nearest(numbers(entry.get("cpus")), numbers(entry.get("memory_nodes"))) for entry in entries or ())


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def probe() -> Probe:
    """Returns this node's GPUs and NICs. Raises JobError where there is no usable GPU."""
    outcome: list[Probe | Exception] = []

    def ask() -> None:
        try:
            outcome.append(_ask_driver())
        except Exception as problem:
            outcome.append(problem)

    # A GPU that has fallen off the bus can block NVML for ever.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(TIMEOUT_S)
    if not outcome:
        raise _fault("driver-fault", f"the NVIDIA driver did not answer in {TIMEOUT_S:g} s. Exclude this node.")
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _fault(code: str, message: str) -> JobError:
    return JobError(error(code, f"On {node_name()}, {message}"))


def _ask_driver() -> Probe:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as problem:
        raise _fault("no-gpu", f"no NVIDIA driver answers ({problem}). Run this on a node with GPUs.") from None
    try:
        devices = _visible(nvml)
        names = sorted({_decoded(nvml.nvmlDeviceGetName(device)) for device in devices})
        if len(names) > 1:
            raise _fault("mixed-gpus", f"the GPUs differ ({', '.join(names)}). Pick one type by CUDA_VISIBLE_DEVICES.")
        if _optional(lambda: any(nvml.nvmlDeviceGetMigMode(device)[0] for device in devices), nvml):
            raise _fault("mig", _PARTITIONED)
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(devices[0])
        memory_mib = nvml.nvmlDeviceGetMemoryInfo(devices[0]).total // 1024**2
        fabric = _optional(lambda: _fabric(devices[0], nvml), nvml)
        nearest = tuple(_nearest(device, nvml) for device in devices)
        return Probe(names[0], (major, minor), memory_mib, len(devices), fabric, _nics(), nearest)
    except nvml.NVMLError as problem:
        raise _fault("driver-fault", f"the NVIDIA driver failed: {problem}. Exclude this node.") from None
    finally:
        _optional(lambda: nvml.nvmlShutdown(), nvml)


def _visible(nvml: Any) -> list[Any]:
    """Opens the GPUs that CUDA will see, in its order. NVML ignores CUDA_VISIBLE_DEVICES."""
    wanted, total = os.environ.get("CUDA_VISIBLE_DEVICES"), nvml.nvmlDeviceGetCount()
    if not total:
        raise _fault("no-gpu", "the driver shows no GPU. Ask the scheduler for some (gpus_per_node).")
    indices = list(range(total)) if wanted is None else _named_indices(wanted, total, nvml)
    if not indices:
        raise _fault("no-gpu", f"CUDA_VISIBLE_DEVICES={wanted!r} hides all {total} GPUs. Unset it.")
    return [nvml.nvmlDeviceGetHandleByIndex(index) for index in indices]


def _named_indices(wanted: str, total: int, nvml: Any) -> list[int]:
    """Reads indices and starts of UUIDs as CUDA does: the list ends at the first entry that names no single GPU."""

    def uuid(index: int) -> str:  # a GPU that is lost has none, and may be another job's
        return _decoded(_optional(lambda: nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)), nvml) or "")

    uuids = [uuid(index) for index in range(total)] if "GPU-" in wanted else []
    indices: list[int] = []
    for entry in (entry.strip() for entry in wanted.split(",")):
        if entry.startswith("MIG-"):
            raise _fault("mig", _PARTITIONED)
        if entry.startswith("GPU-"):
            named = [index for index in range(total) if uuids[index].startswith(entry)]
        else:
            named = [index for index in range(total) if re.fullmatch(f"0*{index}", entry)]
        if len(named) != 1:
            break
        if named[0] in indices:
            raise _fault("no-gpu", f"CUDA_VISIBLE_DEVICES={wanted!r} names GPU {named[0]} twice. Name each once.")
        indices += named
    return indices


def _nearest(device: Any, nvml: Any) -> Nearest:
    cpus = _optional(lambda: nvml.nvmlDeviceGetCpuAffinity(device, _MASK_WORDS), nvml)
    nodes = _optional(
        lambda: nvml.nvmlDeviceGetMemoryAffinity(device, _MASK_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE), nvml
    )
    return Nearest(_set_bits(cpus or ()), _set_bits(nodes or ()))


def _set_bits(mask: Iterable[int]) -> tuple[int, ...]:
    return tuple(64 * place + bit for place, bits in enumerate(mask) if bits for bit in range(64) if bits >> bit & 1)


def _decoded(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _optional(query: Callable[[], _T], nvml: Any) -> _T | None:
    """Returns the query's answer, or None if it fails. Older drivers, bindings and GPUs lack some queries."""
    try:
        return query()
    except (nvml.NVMLError, AttributeError):
        return None


def _fabric(device: Any, nvml: Any) -> str | None:
    info = nvml.c_nvmlGpuFabricInfo_t()
    nvml.nvmlDeviceGetGpuFabricInfo(device, ctypes.byref(info))
    cluster = bytes(info.clusterUuid)
    # An 8-GPU board reports a completed fabric too; only a non-zero cluster means NVLink between nodes.
    joined = info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == 0 and any(cluster)
    return f"{cluster.hex()}.{info.cliqueId}" if joined else None


def _nics() -> dict[str, float]:
    rates = {}
    for port in sorted(INFINIBAND.glob("*/ports/*")):
        try:
            if (port / "state").read_text().startswith("4:"):  # "4: ACTIVE"
                rates[f"{port.parent.parent.name}/{port.name}"] = positive((port / "rate").read_text().split()[0])
        except (OSError, ValueError, IndexError):
            continue
    return rates


def contradictions(node: Probe, job: Job | None = None) -> Iterator[Finding]:
    """Yields a finding for each way in which this node is not what the plan assumes.

    Plans use the hardware table's row, so that all nodes reach the same one.
    """
    gpu = node.gpu
    alone = job is not None and job.num_nodes == 1
    if job and node.count < job.gpus_per_node:
        message = f"The job needs {job.gpus_per_node} GPUs a node and sees {node.count}. Set num_gpus_per_node."
        yield error("too-few-gpus", message)
    if node.memory_mib / 1024 < 0.95 * gpu.memory_gib:
        message = f"The GPU has {node.memory_mib / 1024:.0f} GiB; plans for {gpu.key} count on {gpu.memory_gib:.0f}."
        yield warning("node-differs", f"{message} Leave more room, with recompute_layers.")
    if gpu.rack_scale and not node.fabric and not alone:
        message = f"The GPU has joined no NVLink fabric, but plans for {gpu.key} count on NVLink between nodes."
        yield warning("node-differs", f"{message} Check the fabric manager and IMEX.")
    assumed = job.link_gbps if job and job.link_gbps else gpu.link_gbps
    seen = sum(node.nics.values()) / node.count
    if node.nics and seen < 0.75 * assumed and not alone:
        message = f"Active NICs give {seen:g} Gb/s a GPU; the plan counts on {assumed:g}."
        yield warning("node-differs", f"{message} If none is down, set link_gbps={seen:g}.")
