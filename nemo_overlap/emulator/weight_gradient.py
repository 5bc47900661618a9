"""Apex's fused weight gradient, for the emulated GPU and for a plain rehearsal alike."""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, require

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]


def wgrad_gemm_accum_fp32(inputs: Any, grad_output: Any, main_grad: Any) -> None:
    require(main_grad.dtype == torch.float32, f"wgrad_gemm_accum_fp32 was given a {main_grad.dtype} gradient buffer.")
    _accumulate(inputs, grad_output, main_grad)


def wgrad_gemm_accum_fp16(inputs: Any, grad_output: Any, main_grad: Any) -> None:
    require(main_grad.dtype == inputs.dtype, f"A {main_grad.dtype} gradient buffer for {inputs.dtype} activations.")
    _accumulate(inputs, grad_output, main_grad)


def _accumulate(inputs: Any, grad_output: Any, main_grad: Any) -> None:
    inputs, grad_output = inputs.detach().flatten(0, -2), grad_output.detach().flatten(0, -2)
    require(
        len(inputs) == len(grad_output) and main_grad.shape == (grad_output.shape[1], inputs.shape[1]),
        f"A weight gradient of {list(main_grad.shape)} from {list(inputs.shape)} and {list(grad_output.shape)}.",
    )
    DEVICE.matmuls += 1
    if DEVICE.computes:
        main_grad.add_(grad_output.t().float() @ inputs.float())
