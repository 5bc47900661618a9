"""The kernels that cast tensors to FP8 and FP4, and those that rearrange them. None of them computes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformer_engine.pytorch.tensor import Float8Quantizer

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.device import require
from nemo_overlap.emulator.memory import new
from nemo_overlap.emulator.native.formats import TORCH_DTYPES, create, refit, shape_of

__all__ = [
    "bgrad_quantize",
    "compute_amax",
    "dequantize",
    "fp8_block_scaling_compute_partial_amax",
    "fp8_block_scaling_partial_cast",
    "fp8_transpose",
    "fused_amax_and_scale_update_after_reduction",
    "quantize",
    "split_quantize",
    "swap_first_dims",
    "zero_pad_kernel",
]

_FP8_BLOCK = 128
_FUSED_HADAMARD_TILE = (64, 128)


def _cast(quantizer: Any, shape: Sequence[int], dtype: Any) -> None:
    """Does what a quantizer does besides filling its output: checks, scratch memory and the reduction of its amax."""
    if not math.prod(shape):
        return
    if getattr(quantizer, "with_amax_reduction", False):
        collectives.record("amax", "all_reduce", 4, overlapped=False)
    if getattr(quantizer, "with_rht", False):
        require(dtype == torch.bfloat16, f"NVFP4's Hadamard transform takes bf16, and not {dtype}.")
        tile_rows, tile_columns = _FUSED_HADAMARD_TILE
        if quantizer.columnwise_usage and (math.prod(shape[:-1]) % tile_rows or shape[-1] % tile_columns):
            new(shape, dtype)  # the transform is then a kernel of its own, whose output counts towards the peak


def cast_result(quantizer: Any, shape: Sequence[int], dtype: Any) -> None:
    """Accounts for the cast of a norm's or a GEMM's result. Only a scale known beforehand lets them write FP8."""
    if quantizer is not None and not isinstance(quantizer, Float8Quantizer):
        unquantized = new(shape, dtype)
        _cast(quantizer, unquantized.shape, dtype)


def _quantized(quantizer: Any, shape: Sequence[int], dtype: Any) -> Any:
    output = create(quantizer, shape, dtype)
    _cast(quantizer, shape, dtype)
    return output


def quantize(tensor: Any, quantizer: Any, output: Any = None, noop_flag: Any = None) -> Any:
    if output is None:
        return _quantized(quantizer, tensor.shape, tensor.dtype)
    shape = shape_of(output)
    require(math.prod(shape) == tensor.numel(), f"Cannot quantize {list(tensor.shape)} into {list(shape)}.")
    refit(output, quantizer)
    _cast(quantizer, tensor.shape, tensor.dtype)
    return output


def dequantize(tensor: Any, dtype: Any) -> Any:
    return new(shape_of(tensor), TORCH_DTYPES[dtype])


def split_quantize(tensor: Any, sections: list[int], quantizers: list[Any]) -> list[Any]:
    require(len(sections) == len(quantizers), f"{len(quantizers)} quantizers for {len(sections)} sections.")
    require(sum(sections) <= len(tensor), f"Sections of {sum(sections)} rows in all, of a tensor with {len(tensor)}.")
    pairs = zip(sections, quantizers, strict=True)
    return [_quantized(quantizer, (rows, *tensor.shape[1:]), tensor.dtype) for rows, quantizer in pairs]


def bgrad_quantize(gradient: Any, quantizer: Any) -> tuple[Any, Any]:
    return new(gradient.shape[-1:], gradient.dtype), _quantized(quantizer, gradient.shape, gradient.dtype)


def fp8_transpose(tensor: Any, dtype: Any, out: Any = None) -> Any:
    if out is None:
        return new((tensor.shape[-1], *tensor.shape[:-1]), torch.uint8)
    require(out.numel() == tensor.numel(), f"Cannot transpose {list(tensor.shape)} into {list(out.shape)}.")
    return out


def swap_first_dims(tensor: Any, out: Any = None) -> Any:
    require(tensor.dim() >= 2, f"{list(tensor.shape)} has no two dimensions to swap.")
    return new((tensor.shape[1], tensor.shape[0], *tensor.shape[2:]), tensor.dtype) if out is None else out


def zero_pad_kernel(scales: Any, padded: Any, *sizes_and_strides: int) -> None:
    """Pads NVFP4's gathered scales. It is a Triton kernel, so its caller has allocated the output."""


def compute_amax(tensor: Any, amax: Any) -> None:
    require(amax.dtype == torch.float32 and amax.numel() == 1, "An amax is one number in fp32.")


def fp8_block_scaling_compute_partial_amax(
    shard: Any, amaxes: Any, height: int, width: int, start: int, block: int
) -> None:
    _check_shard(shard, amaxes, block)


def fp8_block_scaling_partial_cast(
    shard: Any, out: Any, scales: Any, height: int, width: int, start: int, block: int, dtype: Any
) -> None:
    _check_shard(shard, scales, block)
    require(out.dtype == torch.uint8, f"A shard of FP8 weights is stored as bytes, and not as {out.dtype}.")


def _check_shard(shard: Any, of_tiles: Any, block: int) -> None:
    require(block == _FP8_BLOCK, f"FP8's blocks have {_FP8_BLOCK} elements, and not {block}.")
    require(of_tiles.dim() == 2 and of_tiles.dtype == torch.float32, "The tiles' scales must be a matrix in fp32.")
    require(shard.dtype in (torch.float32, torch.bfloat16), f"Master weights in {shard.dtype} cannot be cast in tiles.")


def fused_amax_and_scale_update_after_reduction(
    reduced: Any, histories: list[Any], scales: list[Any], algorithm: str, dtype: Any, margin: float
) -> None:
    require(len(histories) == len(scales), f"{len(histories)} amax histories for {len(scales)} scales.")
