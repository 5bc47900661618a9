"""The questions to NVML that take more than one call. `nvml` is the module pynvml, once it is initialised."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, TypeVar

from nemo_overlap.plan.findings import JobError, error

_PARTITIONED = error("mig", "a GPU is partitioned (MIG), and its parts cannot use NCCL together. Use whole GPUs.")
_MASK_WORDS = 128  # of 64 bits; Linux has at most 8,192 CPUs
_FABRIC_COMPLETED = 3
_T = TypeVar("_T")


def optional(query: Callable[[], _T], nvml: Any) -> _T | None:
    """Returns the query's answer, or None if it fails. Older drivers, bindings and GPUs lack some queries."""
    try:
        return query()
    except (nvml.NVMLError, AttributeError):
        return None


def visible_devices(nvml: Any) -> list[Any]:
    """Opens the GPUs that CUDA will see, in its order. NVML ignores CUDA_VISIBLE_DEVICES."""
    wanted, total = os.environ.get("CUDA_VISIBLE_DEVICES"), nvml.nvmlDeviceGetCount()
    if not total:
        raise JobError(error("no-gpu", "the driver shows no GPU. Ask the scheduler for some (gpus_per_node)."))
    indices = list(range(total)) if wanted is None else _named_indices(wanted, total, nvml)
    if not indices:
        raise JobError(error("no-gpu", f"CUDA_VISIBLE_DEVICES={wanted!r} hides all {total} GPUs. Unset it."))
    devices = [nvml.nvmlDeviceGetHandleByIndex(index) for index in indices]
    if optional(lambda: any(nvml.nvmlDeviceGetMigMode(device)[0] for device in devices), nvml):
        raise JobError(_PARTITIONED)
    return devices


def _named_indices(wanted: str, total: int, nvml: Any) -> list[int]:
    """Reads indices and starts of UUIDs as CUDA does: the list ends at the first entry that names no single GPU."""

    def uuid(index: int) -> str:  # a GPU that is lost has none, and may be another job's
        return _decoded(optional(lambda: nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)), nvml) or "")

    uuids = [uuid(index) for index in range(total)] if "GPU-" in wanted else []
    indices: list[int] = []
    for entry in (entry.strip() for entry in wanted.split(",")):
        if entry.startswith("MIG-"):
            raise JobError(_PARTITIONED)
        if entry.startswith("GPU-"):
            named = [index for index in range(total) if uuids[index].startswith(entry)]
            if not named and not all(uuids):
                raise JobError(error("driver-fault", f"{entry} does not answer. Exclude this node."))
        else:
            named = [index for index in range(total) if re.fullmatch(f"0*{index}", entry)]
        if len(named) != 1:
            break
        if named[0] in indices:
            message = f"CUDA_VISIBLE_DEVICES={wanted!r} names GPU {named[0]} twice. Name each once."
            raise JobError(error("no-gpu", message))
        indices += named
    return indices


def common_name(devices: Sequence[Any], nvml: Any) -> str:
    names = sorted({_decoded(nvml.nvmlDeviceGetName(device)) for device in devices})
    if len(names) > 1:
        message = f"the GPUs differ ({', '.join(names)}). Pick one type by CUDA_VISIBLE_DEVICES."
        raise JobError(error("mixed-gpus", message))
    return names[0]


def _decoded(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def least_memory_mib(devices: Sequence[Any], nvml: Any) -> int:
    """Returns the memory of the smallest GPU. Cards of one name may differ, and every rank runs the same plan."""
    try:
        return int(min(nvml.nvmlDeviceGetMemoryInfo(device).total for device in devices)) // 1024**2
    except nvml.NVMLError_NotSupported:  # a GPU without memory of its own, such as GB10, uses the host's
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024**2


def nearest_cpus(device: Any, nvml: Any) -> tuple[int, ...]:
    return _set_bits(optional(lambda: nvml.nvmlDeviceGetCpuAffinity(device, _MASK_WORDS), nvml) or ())


def nearest_memory_nodes(device: Any, nvml: Any) -> tuple[int, ...]:
    mask = optional(lambda: nvml.nvmlDeviceGetMemoryAffinity(device, _MASK_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE), nvml)
    return _set_bits(mask or ())


def _set_bits(mask: Iterable[int]) -> tuple[int, ...]:
    return tuple(64 * place + bit for place, bits in enumerate(mask) if bits for bit in range(64) if bits >> bit & 1)


def nvlink_domain(devices: Sequence[Any], nvml: Any) -> int | None:
    """Returns the size of the largest equal runs of consecutive GPUs in which NVLink joins every pair.

    Gives None for a single GPU, and where the driver does not say.
    """

    def linked(first: int, second: int) -> bool:
        status = nvml.nvmlDeviceGetP2PStatus(devices[first], devices[second], nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)

    pairs = list(combinations(range(len(devices)), 2))
    unlinked = optional(lambda: [pair for pair in pairs if not linked(*pair)], nvml)
    if not pairs or unlinked is None:
        return None
    sizes = (size for size in range(len(devices), 0, -1) if len(devices) % size == 0)
    return next(size for size in sizes if all(first // size != second // size for first, second in unlinked))


class _FabricInfo(ctypes.Structure):
    """NVML's nvmlGpuFabricInfo_t. Bindings up to 13.580 give the cluster 80 bytes, and so misread all that follows."""

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


def fabric(device: Any, nvml: Any) -> str | None:
    """Returns a name that is equal on the nodes that NVLink joins."""
    info = _FabricInfo()
    optional(lambda: nvml.nvmlDeviceGetGpuFabricInfo(device, ctypes.byref(info)), nvml)
    # An 8-GPU board reports a completed fabric too; only a non-zero cluster means NVLink between nodes.
    joined = info.state == _FABRIC_COMPLETED and info.status == 0 and any(info.cluster)
    return f"{bytes(info.cluster).hex()}.{info.clique}" if joined else None
