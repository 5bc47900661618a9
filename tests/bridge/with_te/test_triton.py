"""Only Bridge's environment has Triton, and so Megatron's own kernels."""

import pytest
import triton

from nemo_overlap.emulator import triton_kernels
from nemo_overlap.emulator.device import DEVICE, EmulatorLimit


@triton.jit
def unknown_kernel():
    pass


def test_an_unknown_kernel_is_the_emulators_limit_and_not_the_jobs_fault(monkeypatch):
    monkeypatch.setattr(DEVICE, "computes", False)
    monkeypatch.setattr(DEVICE, "limits", [])
    triton_kernels.install()
    with pytest.raises(EmulatorLimit, match=r"lacks the Triton kernel \S+\.unknown_kernel"):
        unknown_kernel[(1,)]()
