"""LayerNorm and RMSNorm. The second is the first without a mean or a bias."""

import math
from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, require
from nemo_overlap.emulator.memory import is_freed, is_on_gpu, new, new_like
from nemo_overlap.emulator.native.formats import TORCH_DTYPES, create, shape_of
from nemo_overlap.emulator.native.quantized import cast_result

__all__ = ["layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_fwd"]


def layernorm_fwd(
    x: Any, gamma: Any, beta: Any, eps: float, out: Any, quantizer: Any, dtype: Any, margin: int, zero_centered: bool
) -> tuple[Any, Any, Any]:
    out, mean, inverse_deviation = _outputs(x, gamma, out, quantizer, dtype)
    if DEVICE.computes:
        mean.copy_(x.float().mean(-1).flatten())
        normal = _normalize(_rows(x) - mean[:, None], eps, inverse_deviation) * _scale(gamma, zero_centered)
        if beta is not None:
            normal = normal + beta
        out.copy_(normal.view(out.shape))
    return out, mean, inverse_deviation


def rmsnorm_fwd(
    x: Any, gamma: Any, eps: float, out: Any, quantizer: Any, dtype: Any, margin: int, zero_centered: bool
) -> tuple[Any, None, Any]:
    out, _, inverse_deviation = _outputs(x, gamma, out, quantizer, dtype)
    if DEVICE.computes:
        out.copy_((_normalize(_rows(x), eps, inverse_deviation) * _scale(gamma, zero_centered)).view(out.shape))
    return out, None, inverse_deviation


def layernorm_bwd(
    gradient: Any, x: Any, mean: Any, inverse_deviation: Any, gamma: Any, margin: int, zero_centered: bool
) -> tuple[Any, Any, Any]:
    x_gradient, gamma_gradient = _backward(gradient, x, mean, inverse_deviation, gamma, zero_centered)
    beta_gradient = new_like(gamma)
    if DEVICE.computes:
        beta_gradient.copy_(_rows(gradient).sum(0))
    return x_gradient, gamma_gradient, beta_gradient


def rmsnorm_bwd(
    gradient: Any, x: Any, inverse_deviation: Any, gamma: Any, margin: int, zero_centered: bool
) -> tuple[Any, Any]:
    return _backward(gradient, x, None, inverse_deviation, gamma, zero_centered)


def _check(x: Any, gamma: Any) -> None:
    require(x.shape[-1] == gamma.numel(), f"A norm of {gamma.numel()} channels was given {list(x.shape)}.")
    require(all(is_on_gpu(t) and not is_freed(t) for t in (x, gamma)), "A norm's input or weight is not in GPU memory.")


def _outputs(x: Any, gamma: Any, out: Any, quantizer: Any, dtype: Any) -> tuple[Any, Any, Any]:
    _check(x, gamma)
    if out is None:
        out = create(quantizer, x.shape, TORCH_DTYPES[dtype])
    require(math.prod(shape_of(out)) == x.numel(), f"A norm's output {list(shape_of(out))} for {list(x.shape)}.")
    cast_result(quantizer, x.shape, TORCH_DTYPES[dtype])
    rows = [x.numel() // x.shape[-1]]
    return out, new(rows, torch.float32), new(rows, torch.float32)


def _rows(tensor: Any) -> Any:
    return tensor.reshape(-1, tensor.shape[-1]).float()


def _scale(gamma: Any, zero_centered: bool) -> Any:
    return gamma.float() + 1 if zero_centered else gamma.float()


def _normalize(rows: Any, eps: float, inverse_deviation: Any) -> Any:
    inverse_deviation.copy_((rows.square().mean(-1) + eps).rsqrt())
    return rows * inverse_deviation[:, None]


def _backward(
    gradient: Any, x: Any, mean: Any, inverse_deviation: Any, gamma: Any, zero_centered: bool
) -> tuple[Any, Any]:
    _check(x, gamma)
    require(gradient.numel() == x.numel(), f"A norm's gradient {list(gradient.shape)} for {list(x.shape)}.")
    x_gradient, gamma_gradient = new_like(x), new_like(gamma)
    if DEVICE.computes:
        normal = (_rows(x) if mean is None else _rows(x) - mean[:, None]) * inverse_deviation[:, None]
        scaled = _rows(gradient) * _scale(gamma, zero_centered)
        through_norm = scaled - normal * (scaled * normal).mean(-1, keepdim=True)
        if mean is not None:
            through_norm -= scaled.mean(-1, keepdim=True)
        x_gradient.copy_((through_norm * inverse_deviation[:, None]).view(x.shape))
        gamma_gradient.copy_((_rows(gradient) * normal).sum(0))
    return x_gradient, gamma_gradient
