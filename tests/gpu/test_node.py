"""The probe and the binding, against what CUDA and Linux say of the same GPUs."""

import os
from pathlib import Path

import pynvml
import pytest
import torch

from nemo_overlap.node.probe import probe
from nemo_overlap.plan.parsing.values import expand_spans, spans
from nemo_overlap.plan.records.hardware import identify

pytestmark = pytest.mark.gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")


def local_cpus(index):
    """Returns the CPUs that Linux lists as local to CUDA's device of this number."""
    pynvml.nvmlInit()
    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
        pci = pynvml.nvmlDeviceGetPciInfo(device)
    finally:
        pynvml.nvmlShutdown()
    path = PCI_DEVICES / f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" / "local_cpulist"
    if not (path.exists() and path.read_text().strip()):
        pytest.skip(f"needs {path}")
    return set(expand_spans(spans(path.read_text())))


def test_the_probe_agrees_with_cuda():
    node, device = probe(), torch.cuda.get_device_properties(0)
    capability, memory_mib = (device.major, device.minor), device.total_memory // 1024**2
    assert (node.name, node.capability) == (device.name, capability)
    assert node.count == len(node.nearest) == torch.cuda.device_count()
    assert 0 <= node.memory_mib - memory_mib <= 1024 + node.memory_mib // 100  # the slack that `identify` allows
    assert node.gpu.key == identify(device.name, capability, memory_mib).key


def test_a_rank_is_bound_to_the_cpus_that_are_local_to_its_gpu(child):
    allowed, nearest = os.sched_getaffinity(0), probe().nearest
    for index in range(torch.cuda.device_count()):
        if not nearest[index].cpus:
            pytest.skip("needs a driver that says which CPUs are nearest")
        if not (local := local_cpus(index) & allowed):
            pytest.skip(f"needs leave to run on a CPU that is local to GPU {index}")
        assert set(child("bound", index)) == local
