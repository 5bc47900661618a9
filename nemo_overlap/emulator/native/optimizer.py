"""The multi-tensor kernels of the optimizer step. Each takes lists of tensors that go together by position."""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, note_written, require
from nemo_overlap.emulator.memory import is_freed, is_on_gpu, new

__all__ = [
    "multi_tensor_adam",
    "multi_tensor_adam_param_remainder",
    "multi_tensor_compute_scale_and_scale_inv",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
]

_Lists = list[list[Any]]


def multi_tensor_l2norm(chunk: int, skip: Any, lists: _Lists, per_tensor: bool = False) -> tuple[Any, Any]:
    _check(lists)
    total, each = new([1], torch.float32), new([len(lists[0]) if per_tensor else 0], torch.float32)
    if DEVICE.computes:
        norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
        total.copy_(norms.norm())
        each.copy_(norms[: len(each)])
    return total, each


def multi_tensor_scale(chunk: int, skip: Any, lists: _Lists, scale: float) -> None:
    _check(lists)
    if DEVICE.computes:
        for source, target in zip(*lists, strict=True):
            target.copy_(source.float().view(target.shape) * scale)


def multi_tensor_compute_scale_and_scale_inv(chunk: int, skip: Any, lists: _Lists, *fp8_format: Any) -> None:
    _check(lists)


def multi_tensor_adam(chunk: int, skip: Any, lists: _Lists, *settings: Any) -> None:
    """Runs a step of Adam. `lists` holds gradients, weights and the two moments, and perhaps fp32 master weights."""
    _check(lists)
    require(len(lists) in (4, 5), f"Adam takes four or five lists of tensors, not {len(lists)}.")
    require(all(tensors[0].dtype == torch.float32 for tensors in lists[2:]), "Adam's state must be fp32.")
    note_written(lists[1])
    if DEVICE.computes:
        for gradient, weight, first, second, *master in zip(*lists, strict=True):
            source = master[0] if master else weight
            updated = _adam(gradient, source.float(), first, second, *settings)
            for target in (weight, *master):
                target.copy_(updated)


def multi_tensor_adam_param_remainder(chunk: int, skip: Any, lists: _Lists, *settings: Any) -> None:
    """Runs a step of Adam on master weights that are stored in two halves.

    The bf16 weight is the rounded upper half, and the last list has the other 16 bits.
    """
    _check(lists)
    dtypes = [tensors[0].dtype for tensors in lists[1:]]
    require(dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.int16], f"Adam with remainders on {dtypes}.")
    note_written(lists[1])
    if DEVICE.computes:
        for gradient, weight, first, second, remainder in zip(*lists, strict=True):
            upper = weight.view(torch.int16)
            master = ((upper.int() << 16) + remainder.int()).view(torch.float32)
            bits = _adam(gradient, master, first, second, *settings).view(torch.int32)
            remainder.copy_(bits.short())
            upper.copy_((bits - remainder.int()) >> 16)


def _check(lists: _Lists) -> None:
    require(len(set(map(len, lists))) == 1, "A multi-tensor kernel was given lists of different lengths.")
    for tensors in lists:
        require(len({tensor.dtype for tensor in tensors}) <= 1, "A multi-tensor kernel was given mixed types.")
        usable = all(is_on_gpu(t) and t.is_contiguous() and not is_freed(t) for t in tensors)
        require(usable, "A multi-tensor kernel needs contiguous tensors in GPU memory.")
    for together in zip(*lists, strict=True):
        require(len({tensor.numel() for tensor in together}) == 1, "A multi-tensor kernel was given unequal sizes.")


def _adam(
    gradient: Any,
    weight: Any,
    first: Any,
    second: Any,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled_decay: int,
    bias_correction: int,
    decay: float,
) -> Any:
    """Updates the moments, and returns the new fp32 weight."""
    gradient = gradient.float().view(weight.shape)
    if not decoupled_decay:
        gradient = gradient + decay * weight
    first.lerp_(gradient, 1 - beta1)
    second.lerp_(gradient.square(), 1 - beta2)
    first_bias, second_bias = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    update = first / first_bias / ((second / second_bias).sqrt() + eps)
    if decoupled_decay:
        update = update + decay * weight
    return weight - lr * update
