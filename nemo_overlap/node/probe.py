"""Asks the driver, through NVML, which GPUs this node has. That creates no CUDA context and reads no CUDA variable."""

import os
import re
import reprlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from nemo_overlap.node import gpu_queries
from nemo_overlap.plan.findings import Finding, JobError, error, note, printable, warning
from nemo_overlap.plan.parsing.values import count, expand_spans, positive, repeated_words, spans, text, word
from nemo_overlap.plan.records.hardware import Gpu, identify
from nemo_overlap.plan.records.job import Job

TIMEOUT_S = 60.0
INFINIBAND = Path("/sys/class/infiniband")
_GET_BINDINGS = "Install the bindings there: pip install --upgrade nvidia-ml-py"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")  # for a terminal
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
    nvlink_domain: int | None = None  # consecutive GPUs of this node that NVLink joins; None if the driver does not say

    @property
    def gpu(self) -> Gpu:
        return identify(self.name, self.capability, self.memory_mib, self.nvlink_domain)

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "gpu": self.gpu.key, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Probe":
        if repeated := repeated_words(stored):
            raise JobError(error("bad-file", f"In the hardware file, {repeated[0]!r} is given twice. Keep one."))
        values = {word(name): value for name, value in stored.items()}
        name = "format"

        def read(key: str, parse: Callable[[Any], _T]) -> _T:
            nonlocal name
            name = key
            return parse(values[key])

        try:
            if read("format", count(1, 10**6)) != 1:
                raise ValueError("is from a newer nemo-overlap; upgrade this one")
            values = {"fabric": None, "nics": {}, "nearest": (), "nvlink_domain": None} | values
            return cls(
                read("name", _label),
                read("capability", _capability),
                read("memory_mib", count(1024, 2**30)),
                read("count", count(1, 1024)),
                read("fabric", lambda fabric: fabric and _label(fabric)),
                read("nics", lambda nics: {_label(nic): positive(rate) for nic, rate in dict(nics or {}).items()}),
                read("nearest", _read_nearest),
                read("nvlink_domain", lambda size: None if size in (None, "") else count(1, 1024)(size)),
            )
        except (KeyError, TypeError, ValueError) as problem:
            cause = "is missing" if isinstance(problem, KeyError) else f"({reprlib.repr(values[name])}) {problem}"
            message = f"In the hardware file, {name} {cause}. `nemo-overlap probe --json` on a node writes a good one."
            raise JobError(error("bad-file", message)) from None


def _label(value: Any) -> str:
    """Parses a name that will be shown. One that was copied from a terminal loses its colours."""
    plain = " ".join(_COLOUR.sub("", text(value)).split())
    return _UNSAFE.sub(lambda letter: printable(letter[0]), text(plain))


def _capability(value: Any) -> tuple[int, int]:
    parts = value if isinstance(value, list | tuple) else word(value).split(".")
    if len(parts) != 2:
        raise ValueError("must be a major and a minor number, such as [9, 0]")
    return count(1, 99)(parts[0]), count(0, 99)(parts[1])


def _read_nearest(entries: Any) -> tuple[Nearest, ...]:
    def numbers(value: Any) -> tuple[int, ...]:
        if isinstance(value, list | tuple):
            return tuple(sorted(set(map(count(0, 2**16), value))))
        return () if value in (None, "") else tuple(expand_spans(spans(value)))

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
        silence = error("driver-fault", f"the NVIDIA driver did not answer in {TIMEOUT_S:g} s. Exclude this node.")
        raise _on_this_node(silence)
    if isinstance(outcome[0], JobError):
        raise _on_this_node(*outcome[0].findings)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _on_this_node(*findings: Finding) -> JobError:
    return JobError(*(replace(finding, message=f"On {node_name()}, {finding.message}") for finding in findings))


def _ask_driver() -> Probe:
    try:
        import pynvml as nvml
    except ImportError as problem:
        message = f"{sys.executable} cannot ask the driver for its GPUs ({problem}). {_GET_BINDINGS}"
        raise JobError(error("unsupported-version", message)) from None

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as problem:
        message = f"no NVIDIA driver answers ({problem}). Run this on a node with GPUs."
        raise JobError(error("no-gpu", message)) from None
    try:
        node = _describe(gpu_queries.visible_devices(nvml), nvml)
    except nvml.NVMLError as problem:
        raise JobError(error("driver-fault", f"the NVIDIA driver failed: {problem}. Exclude this node.")) from None
    except AttributeError as problem:
        raise _bindings_too_old(nvml, problem.name) from None
    finally:
        gpu_queries.optional(lambda: nvml.nvmlShutdown(), nvml)
    if node.gpu.rack_scale and not hasattr(nvml, "nvmlDeviceGetGpuFabricInfo"):  # it would seem to have no fabric
        raise _bindings_too_old(nvml, "nvmlDeviceGetGpuFabricInfo")
    return node


def _bindings_too_old(nvml: Any, lacking: str | None) -> JobError:
    message = f"{sys.executable} imports {nvml.__file__}, which is too old to have {lacking}. {_GET_BINDINGS}"
    return JobError(error("unsupported-version", message))


def _describe(devices: list[Any], nvml: Any) -> Probe:
    name = gpu_queries.common_name(devices, nvml)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(devices[0])
    return Probe(
        name,
        (major, minor),
        gpu_queries.least_memory_mib(devices, nvml),
        len(devices),
        gpu_queries.fabric(devices[0], nvml),
        _nics(),
        tuple(Nearest(gpu_queries.nearest_cpus(d, nvml), gpu_queries.nearest_memory_nodes(d, nvml)) for d in devices),
        gpu_queries.nvlink_domain(devices, nvml),
    )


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
        yield error(
            "too-few-gpus",
            f"The job needs {job.gpus_per_node} GPUs a node and sees {node.count}. Every rank must see all of its "
            "node's: remove what hides some (gpus_per_task, --gpu-bind, CUDA_VISIBLE_DEVICES), or ask the scheduler "
            "for more (gpus_per_node). If the node has no more, set num_gpus_per_node.",
        )
    counted_on = min(gpu.nvlink_domain, node.count, job.gpus_per_node if job else node.count)
    if node.nvlink_domain and node.nvlink_domain < counted_on:
        message = f"The NVLink domain here is {node.nvlink_domain}; plans for {gpu.key} count on {counted_on}."
        yield warning("node-differs", f"{message} Check the fabric manager, or set tp_comm_overlap=False.")
    if gpu.rack_scale and not node.fabric and not alone:
        message = f"The GPU has joined no NVLink fabric, but plans for {gpu.key} count on NVLink between nodes."
        yield warning("node-differs", f"{message} Check the fabric manager and IMEX.")
    assumed = job.link_gbps if job and job.link_gbps else gpu.link_gbps
    seen = sum(node.nics.values()) / node.count
    if node.nics and seen < 0.75 * assumed and not alone:
        message = f"Active NICs give {seen:g} Gb/s a GPU; the plan counts on {assumed:g}."
        yield warning("node-differs", f"{message} If none is down, set link_gbps={seen:g}.")
    if job and not node.nics and not job.link_gbps and not alone and job.gpus > gpu.nvlink_reach(job.gpus_per_node):
        yield note(
            "network-unchecked",
            f"The plan assumes a network of {assumed:g} Gb/s a GPU, and {INFINIBAND} shows no active port to check "
            "that by, as on Slingshot, TCPX or plain Ethernet. Set link_gbps to your network's rate.",
        )
