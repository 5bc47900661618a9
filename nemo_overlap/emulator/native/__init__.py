"""Stand-ins for the native functions of Transformer Engine 2.9 and Apex, under their own names.

Each makes the checks that the real one makes and allocates its outputs. If the device computes, it also fills them.
"""

import inspect
from typing import Any

import torch
import transformer_engine

from nemo_overlap.emulator import weight_gradient
from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator
from nemo_overlap.emulator.native import (
    attention,
    cross_entropy,
    experts,
    gemm,
    norms,
    optimizer,
    quantized,
    rotary,
    router,
    te_2_16,
    userbuffers,
)
from nemo_overlap.emulator.te_source import FOR_BRIDGE

_MODULES = [
    *(attention, cross_entropy, experts, gemm, norms, optimizer),
    *(quantized, rotary, router, userbuffers, weight_gradient),
]
if transformer_engine.__version__.startswith(f"{FOR_BRIDGE.series}."):
    _MODULES.append(te_2_16)
STAND_INS = {name: getattr(module, name) for module in _MODULES for name in module.__all__}
STAND_INS |= {  # what NVIDIA's image answers
    "get_cudnn_version": lambda: 91300,
    "get_cublasLt_version": lambda: 130000,
    "get_num_cublas_streams": lambda: 4,
}


def call_native(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name not in STAND_INS:
        beyond_the_emulator(f"Transformer Engine's native function {name}")
    DEVICE.native_calls.add(name)
    try:
        # What a stand-in makes on its way is not the GPU's memory, and is no part of any autograd graph.
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            return STAND_INS[name](*args, **kwargs)
    except TypeError:
        if not _accepts(STAND_INS[name], args, kwargs):
            beyond_the_emulator(f"{name} as this release of Transformer Engine calls it, and follows 2.9 and 2.16")
        raise


def _accepts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
