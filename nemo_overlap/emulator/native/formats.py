"""FP8 and FP4 tensors: which copies of them exist, and how large they are. They never hold values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformer_engine_torch as tex
from transformer_engine.pytorch import tensor as te
from transformer_engine.pytorch.constants import TE_DType

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require
from nemo_overlap.emulator.memory import new

TORCH_DTYPES = {te_dtype: dtype for dtype, te_dtype in TE_DType.items() if dtype.itemsize > 1}
_MX_BLOCK, _FP4_BLOCK = 32, 16
_USAGES = ("rowwise", "columnwise")

_Shape = Sequence[int]
_Parts = dict[str, tuple[_Shape, Any]]  # the shape and type of each; in its name, {} stands for the usage


def _mxfp8_parts(quantizer: Any, shape: _Shape, by_columns: bool) -> _Parts:
    _require_blocks("MXFP8", _MX_BLOCK, shape)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if by_columns:
        scales = _padded(rows // _MX_BLOCK, 4), _padded(columns, 128)
    else:
        scales = _padded(rows, 128), _padded(columns // _MX_BLOCK, 4)
    return {"{}_data": (shape, torch.uint8), "{}_scale_inv": (scales, torch.uint8)}


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _blockwise_parts(quantizer: Any, shape: _Shape, by_columns: bool) -> _Parts:
    compact_tiles = quantizer.all_gather_usage and quantizer.block_scaling_dim == 2
    require(not compact_tiles, "FP8 in tiles of 128 x 128 has no form that can be gathered.")
    return {
        "{}_data": (quantizer.get_columnwise_shape(shape) if by_columns else shape, torch.uint8),
        "{}_scale_inv": (quantizer.get_scale_shape(shape, by_columns), torch.float32),
    }


def _nvfp4_parts(quantizer: Any, shape: _Shape, by_columns: bool) -> _Parts:
    _require_blocks("NVFP4", _FP4_BLOCK, shape)
    *outer, inner = (shape[-1], math.prod(shape[:-1])) if by_columns else shape
    return {
        "{}_data": ((*outer, inner // 2), torch.uint8),
        "{}_scale_inv": (quantizer.get_scale_shape(shape, by_columns), torch.uint8),
        "amax_{}": ([1], torch.float32),
    }


def _require_blocks(name: str, block: int, shape: _Shape) -> None:
    tiled = math.prod(shape[:-1]) % block == shape[-1] % block == 0
    require(tiled, f"{name}'s blocks of {block} do not tile {list(shape)}.")


def _blockwise_settings(quantizer: Any) -> dict[str, Any]:
    forms = tex.Float8BlockScaleTensorFormat
    return {
        "fp8_dtype": quantizer.dtype,
        "is_2D_scaled": quantizer.block_scaling_dim == 2,
        "data_format": forms.COMPACT if quantizer.all_gather_usage else forms.GEMM_READY,
    }


@dataclass(frozen=True)
class _BlockFormat:
    """A format with a scale for each block. Its copies by rows and by columns have scales of their own."""

    storage: Any
    tensor: Any
    parts: Callable[[Any, _Shape, bool], _Parts]
    settings: Callable[[Any], dict[str, Any]]


_BLOCK_FORMATS = {
    te.MXFP8Quantizer: _BlockFormat(
        te.MXFP8TensorStorage, te.MXFP8Tensor, _mxfp8_parts, lambda quantizer: {"fp8_dtype": quantizer.dtype}
    ),
    te.Float8BlockQuantizer: _BlockFormat(
        te.Float8BlockwiseQTensorStorage, te.Float8BlockwiseQTensor, _blockwise_parts, _blockwise_settings
    ),
    te.NVFP4Quantizer: _BlockFormat(
        te.NVFP4TensorStorage, te.NVFP4Tensor, _nvfp4_parts, lambda quantizer: {"fp4_dtype": quantizer.dtype}
    ),
}
_STORAGES = (te.Float8TensorStorage, *(each.storage for each in _BLOCK_FORMATS.values()))


def is_quantized(tensor: Any) -> bool:
    return isinstance(tensor, te.QuantizedTensorStorage)


def format_of(tensor: Any) -> Any:
    """Returns the storage class of a quantized tensor, and the type of a plain one's elements."""
    if not is_quantized(tensor):
        return tensor.dtype
    if not isinstance(tensor, _STORAGES):
        beyond_the_emulator(f"tensors of the kind {type(tensor).__name__}")
    return next(storage for storage in _STORAGES if isinstance(tensor, storage))


def reads_either_layout(tensor: Any) -> bool:
    """Returns whether a GEMM can do without this tensor's transpose."""
    return isinstance(tensor, te.Float8TensorStorage) and _has_any_layout_gemm()


def _has_any_layout_gemm() -> bool:
    major = DEVICE.board.capability[0]
    return 10 <= major < 12 or major >= 13


def copies_of(tensor: Any) -> tuple[Any, Any]:
    """Returns the tensor's data by rows and by columns, with None for a copy that it lacks."""
    if format_of(tensor) is te.Float8TensorStorage:
        return tensor._data, None if tensor._transpose_invalid else tensor._transpose
    return tensor._rowwise_data, tensor._columnwise_data


def shape_of(tensor: Any) -> tuple[int, ...]:
    if not is_quantized(tensor):
        return tuple(tensor.shape)
    by_rows, by_columns = copies_of(tensor)
    require(by_rows is not None or by_columns is not None, "A quantized tensor has no data.")
    shape = list((by_columns if by_rows is None else by_rows).shape)
    if isinstance(tensor, te.NVFP4TensorStorage):
        shape[-1] *= 2  # two elements share a byte
    return (*shape[1:], *shape[:1]) if by_rows is None and _transposes_columns(tensor) else tuple(shape)


def _transposes_columns(tensor: Any) -> bool:
    if isinstance(tensor, te.Float8BlockwiseQTensorStorage):
        return bool(tensor._is_gemm_ready_format())
    return not isinstance(tensor, te.MXFP8TensorStorage)


def create(quantizer: Any, shape: _Shape, dtype: Any) -> Any:
    """Returns an output in the quantizer's format, or a plain one without a quantizer."""
    if quantizer is None:
        return new(shape, dtype)
    if DEVICE.computes:
        beyond_the_emulator("arithmetic in FP8 and FP4")
    common = {"quantizer": quantizer} | ({} if quantizer.internal else {"shape": tuple(shape), "dtype": dtype})
    if block_format := _BLOCK_FORMATS.get(type(quantizer)):
        kind = block_format.storage if quantizer.internal else block_format.tensor
        return kind(**common, **block_format.settings(quantizer), **_block_copies(quantizer, shape))
    if not isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer):
        beyond_the_emulator(f"the format of {type(quantizer).__name__}")
    by_rows, by_columns = _fp8_copies(quantizer, shape)
    kind = te.Float8TensorStorage if quantizer.internal else te.Float8Tensor
    scale = new([1], torch.float32)
    return kind(**common, fp8_dtype=quantizer.dtype, data=by_rows, data_transpose=by_columns, fp8_scale_inv=scale)


def refit(tensor: Any, quantizer: Any) -> None:
    """Gives the tensor the copies that the quantizer asks for, and takes the others away."""
    shape = shape_of(tensor)
    if isinstance(tensor, te.Float8TensorStorage):
        tensor._data, tensor._transpose = _fp8_copies(quantizer, shape, tensor._data, tensor._transpose)
        tensor._transpose_invalid = tensor._transpose is None
    elif is_quantized(tensor):
        for name, part in _block_copies(quantizer, shape, tensor).items():
            setattr(tensor, f"_{name}", part)


def _fp8_copies(quantizer: Any, shape: _Shape, by_rows: Any = None, by_columns: Any = None) -> tuple[Any, Any]:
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


def _block_copies(quantizer: Any, shape: _Shape, existing: Any = None) -> dict[str, Any]:
    """Returns every part by its name, with None where the quantizer has no use for it. It reuses existing ones."""
    parts = {}
    for by_columns, usage in enumerate(_USAGES):
        for pattern, size in _BLOCK_FORMATS[type(quantizer)].parts(quantizer, shape, bool(by_columns)).items():
            name = pattern.format(usage)
            part = getattr(existing, f"_{name}", None)
            if not getattr(quantizer, f"{usage}_usage"):
                part = None
            elif part is None:
                part = new(*size)
            parts[name] = part
    return parts
