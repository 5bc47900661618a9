"""FP8 and MXFP8 tensors: which copies of them exist, and how large they are. They never hold values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformer_engine.pytorch import tensor as te
from transformer_engine.pytorch.constants import TE_DType

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require
from nemo_overlap.emulator.memory import new

__all__ = [
    "bgrad_quantize",
    "dequantize",
    "fp8_transpose",
    "fused_amax_and_scale_update_after_reduction",
    "quantize",
    "split_quantize",
]

TORCH_DTYPES = {te_dtype: dtype for dtype, te_dtype in TE_DType.items() if dtype.itemsize > 1}
_MX_BLOCK = 32


def is_quantized(tensor: Any) -> bool:
    return isinstance(tensor, te.QuantizedTensorStorage)


def reads_either_layout(tensor: Any) -> bool:
    """Returns whether a GEMM can do without this tensor's transpose."""
    return isinstance(tensor, te.Float8TensorStorage) and _has_any_layout_gemm()


def _has_any_layout_gemm() -> bool:
    major = DEVICE.board.capability[0]
    return 10 <= major < 12 or major >= 13


def copies_of(tensor: Any) -> tuple[Any, Any]:
    """Returns the tensor's data by rows and by columns, with None for a copy that it lacks."""
    if isinstance(tensor, te.MXFP8TensorStorage):
        return tensor._rowwise_data, tensor._columnwise_data
    if not isinstance(tensor, te.Float8TensorStorage):
        beyond_the_emulator(f"tensors of the kind {type(tensor).__name__}")
    return tensor._data, None if tensor._transpose_invalid else tensor._transpose


def shape_of(tensor: Any) -> tuple[int, ...]:
    if not is_quantized(tensor):
        return tuple(tensor.shape)
    by_rows, by_columns = copies_of(tensor)
    require(by_rows is not None or by_columns is not None, "A quantized tensor has no data.")
    if by_rows is not None:
        return tuple(by_rows.shape)
    if isinstance(tensor, te.MXFP8TensorStorage):
        return tuple(by_columns.shape)
    return (*by_columns.shape[1:], *by_columns.shape[:1])


def create(quantizer: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Returns an output in the quantizer's format, or a plain one without a quantizer."""
    if quantizer is None:
        return new(shape, dtype)
    if DEVICE.computes:
        beyond_the_emulator("arithmetic in FP8")
    common = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if not quantizer.internal:
        common |= {"shape": tuple(shape), "dtype": dtype}
    if isinstance(quantizer, te.MXFP8Quantizer):
        kind = te.MXFP8TensorStorage if quantizer.internal else te.MXFP8Tensor
        return kind(**common, **_mxfp8_parts(quantizer, shape))
    if not isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer):
        beyond_the_emulator(f"the format of {type(quantizer).__name__}")
    by_rows, by_columns = _fp8_copies(quantizer, shape)
    kind = te.Float8TensorStorage if quantizer.internal else te.Float8Tensor
    return kind(**common, data=by_rows, data_transpose=by_columns, fp8_scale_inv=new([1], torch.float32))


def _fp8_copies(quantizer: Any, shape: Sequence[int], by_rows: Any = None, by_columns: Any = None) -> tuple[Any, Any]:
    """Returns the copies by rows and by columns that the quantizer asks for. It reuses the given ones."""
    if not (quantizer.rowwise_usage or _has_any_layout_gemm()):
        by_rows = None
    elif by_rows is None:
        by_rows = new(shape, torch.uint8)
    if not quantizer.columnwise_usage or _has_any_layout_gemm():
        by_columns = None
    elif by_columns is None:
        by_columns = new((*shape[-1:], *shape[:-1]), torch.uint8)
    return by_rows, by_columns


def _mxfp8_parts(quantizer: Any, shape: Sequence[int]) -> dict[str, Any]:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    require(rows % _MX_BLOCK == columns % _MX_BLOCK == 0, f"MXFP8's blocks of 32 do not tile {list(shape)}.")
    scales = {
        "rowwise": (_padded(rows, 128), _padded(columns // _MX_BLOCK, 4)),
        "columnwise": (_padded(rows // _MX_BLOCK, 4), _padded(columns, 128)),
    }
    parts = {}
    for usage, scale_shape in scales.items():
        used = getattr(quantizer, f"{usage}_usage")
        parts[f"{usage}_data"] = new(shape, torch.uint8) if used else None
        parts[f"{usage}_scale_inv"] = new(scale_shape, torch.uint8) if used else None
    return parts


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def quantize(tensor: Any, quantizer: Any, output: Any = None, noop_flag: Any = None) -> Any:
    if getattr(quantizer, "with_amax_reduction", False):
        collectives.record("amax", "all_reduce", 4, overlapped=False)
    if output is None:
        return create(quantizer, tensor.shape, tensor.dtype)
    shape = shape_of(output)
    require(math.prod(shape) == tensor.numel(), f"Cannot quantize {list(tensor.shape)} into {list(shape)}.")
    if isinstance(output, te.Float8TensorStorage):
        output._data, output._transpose = _fp8_copies(quantizer, shape, output._data, output._transpose)
        output._transpose_invalid = output._transpose is None
    elif isinstance(output, te.MXFP8TensorStorage):
        has = tuple(copy is not None for copy in copies_of(output))
        if has != (quantizer.rowwise_usage, quantizer.columnwise_usage):
            for name, part in _mxfp8_parts(quantizer, shape).items():
                if part is None or getattr(output, f"_{name}") is None:
                    setattr(output, f"_{name}", part)
    return output


def dequantize(tensor: Any, dtype: Any) -> Any:
    return new(shape_of(tensor), TORCH_DTYPES[dtype])


def split_quantize(tensor: Any, sections: list[int], quantizers: list[Any]) -> list[Any]:
    require(len(sections) == len(quantizers), f"{len(quantizers)} quantizers for {len(sections)} sections.")
    require(sum(sections) <= len(tensor), f"Sections of {sum(sections)} rows in all, of a tensor with {len(tensor)}.")
    pairs = zip(sections, quantizers, strict=True)
    return [create(quantizer, (rows, *tensor.shape[1:]), tensor.dtype) for rows, quantizer in pairs]


def bgrad_quantize(gradient: Any, quantizer: Any) -> tuple[Any, Any]:
    return new(gradient.shape[-1:], gradient.dtype), create(quantizer, gradient.shape, gradient.dtype)


def fp8_transpose(tensor: Any, dtype: Any, out: Any = None) -> Any:
    if out is None:
        return new((tensor.shape[-1], *tensor.shape[:-1]), torch.uint8)
    require(out.numel() == tensor.numel(), f"Cannot transpose {list(tensor.shape)} into {list(out.shape)}.")
    return out


def fused_amax_and_scale_update_after_reduction(
    reduced: Any, histories: list[Any], scales: list[Any], algorithm: str, dtype: Any, margin: float
) -> None:
    require(len(histories) == len(scales), f"{len(histories)} amax histories for {len(scales)} scales.")
