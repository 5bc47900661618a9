"""Stands in for launching Megatron's own Triton kernels. Transformer Engine's are among its native functions."""

import sys
from collections.abc import Callable
from typing import Any

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator

# Their kernels only fill what their callers have checked and allocated, and nothing branches on the values.
_ONLY_FILL = ("megatron.core.fusions.fused_swiglu_triton", "megatron.core.fusions.fused_embedding_wgrad")


def install() -> None:
    if jit := sys.modules.get("triton.runtime.jit"):  # Megatron has imported it, if it is there
        jit.KernelInterface.__getitem__ = _launcher


def _launcher(kernel: Any, grid: Any) -> Callable[..., None]:
    while hasattr(kernel, "fn"):  # down to the Python function, through any autotuner
        kernel = kernel.fn
    if DEVICE.computes or kernel.__module__ not in _ONLY_FILL:
        beyond_the_emulator(f"the Triton kernel {kernel.__module__}.{kernel.__name__}")
    return lambda *_, **__: None
