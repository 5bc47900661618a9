"""cuBLAS's matrix products, alone or beside a userbuffer's collective. As in cuBLAS, the product is B times A."""

import math
from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require
from nemo_overlap.emulator.memory import is_freed, is_on_gpu, new
from nemo_overlap.emulator.native.formats import (
    TORCH_DTYPES,
    copies_of,
    create,
    format_of,
    is_quantized,
    reads_either_layout,
    shape_of,
)
from nemo_overlap.emulator.native.quantized import cast_result

__all__ = ["generic_gemm", "te_general_grouped_gemm"]

_ALIGNMENT = 16  # bytes


def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Any,
    quantizer: Any,
    out_dtype: Any,
    bias: Any,
    bias_dtype: Any,
    gelu: bool,
    gelu_in: Any,
    grad: bool,
    workspace: Any,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Any = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Any, Any, Any, Any]:
    shape = _product_shape(a, transpose_a, b, transpose_b)
    require(accumulate or not beta, f"A GEMM that does not accumulate has no use for beta={beta}.")
    if out is None:
        dtype = a.dtype if out_dtype is None else TORCH_DTYPES[out_dtype]
        out = create(quantizer, shape, dtype)
        cast_result(quantizer, shape, dtype)
    else:
        require(shape_of(out) == shape, f"A GEMM's output is {list(shape_of(out))}, and its product {list(shape)}.")
        if out_dtype is not None and not is_quantized(out):
            require(out.dtype == TORCH_DTYPES[out_dtype], f"A GEMM's output is {out.dtype}, not {out_dtype.name}.")
    bias_gradient = new(shape_of(b)[-1:], out.dtype) if grad and bias is not None else None
    before_gelu = new(shape, TORCH_DTYPES[bias_dtype]) if gelu and not grad else None

    gathers = comm_overlap is not None and comm_type.name == "AG"
    if gathers:
        comm_overlap.all_gather(None if bulk_overlap else shape_of(b), bulk_overlap)
        if DEVICE.computes and not bulk_overlap:
            b = comm_overlap.get_buffer(shape=b.shape)
    DEVICE.matmuls += 1
    if DEVICE.computes:
        if gelu or (gathers and extra_output is not None):
            beyond_the_emulator("the arithmetic of a GEMM's GELU, or of its copy of a gathered input")
        product = alpha * _product(a, transpose_a, b, transpose_b).view(shape)
        if accumulate:
            product += (1.0 if beta is None else beta) * out
        _store(product, out, b, bias, bias_gradient)
    if comm_overlap is not None and not gathers:
        comm_overlap.reduce_scatter(None if bulk_overlap else out, extra_output)
    return out, bias_gradient, before_gelu, extra_output


def te_general_grouped_gemm(
    a: list[Any],
    transpose_a: bool,
    b: list[Any],
    transpose_b: bool,
    outs: list[Any],
    out_dtype: Any,
    rows: list[int],
    biases: list[Any],
    bias_dtype: Any,
    single_output: bool,
    before_gelu: list[Any],
    grad: bool,
    workspaces: list[Any],
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    sm_count: int,
) -> list[Any]:
    shapes = [_product_shape(left, transpose_a, right, transpose_b) for left, right in zip(a, b, strict=True)]
    needed, given = sum(map(math.prod, shapes)), sum(out.numel() for out in outs)
    require(needed == given, f"A grouped GEMM's products have {needed} elements, and its outputs {given}.")
    DEVICE.matmuls += 1
    if DEVICE.computes:
        pieces = outs[0].view(-1).split(list(map(math.prod, shapes))) if single_output else outs
        for left, right, piece, bias, shape in zip(a, b, pieces, biases, shapes, strict=True):
            out = piece.view(shape)
            product = _product(left, transpose_a, right, transpose_b).view(shape)
            if accumulate:
                product = product + out
            given_bias = bias if bias.numel() else None
            bias_gradient = given_bias if grad else None
            _store(product, out, right, given_bias, bias_gradient)
    return biases


def _product_shape(a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> tuple[int, ...]:
    DEVICE.operand_kinds.add(type(a).__name__)
    require(is_quantized(a) == is_quantized(b), "A GEMM has one operand in FP8 or FP4, and one that is not.")
    require(format_of(a) == format_of(b), "A GEMM's operands are of two types.")
    tiled = [getattr(operand, "_is_2D_scaled", False) for operand in (a, b)]
    require(not all(tiled), "Only one operand of a GEMM can have FP8 scales in tiles of 128 x 128.")
    _check_operand(a, by_rows=transpose_a)
    _check_operand(b, by_rows=not transpose_b)
    a_shape, b_shape = shape_of(a), shape_of(b)
    a_rows, b_rows = math.prod(a_shape[:-1]), math.prod(b_shape[:-1])
    a_inner, a_outer = (a_shape[-1], a_rows) if transpose_a else (a_rows, a_shape[-1])
    b_inner, b_outer = (b_rows, b_shape[-1:]) if transpose_b else (b_shape[-1], b_shape[:-1])
    require(a_inner == b_inner, f"A GEMM's operands {list(a_shape)} and {list(b_shape)} have no common inner size.")
    return (*b_outer, a_outer)


def _check_operand(operand: Any, by_rows: bool) -> None:
    data = operand
    if is_quantized(operand):
        row_data, column_data = copies_of(operand)
        data, other = (row_data, column_data) if by_rows else (column_data, row_data)
        if data is None and reads_either_layout(operand):
            data = other
        require(data is not None, f"A quantized operand of a GEMM has no copy by {'rows' if by_rows else 'columns'}.")
        if data.numel():
            line = data.shape[-1] if data is row_data else math.prod(data.shape[1:])
            rule = f"cuBLAS reads lines of a multiple of {_ALIGNMENT} bytes, and {list(shape_of(operand))} has {line}"
            require(line % _ALIGNMENT == 0, f"{rule} in its copy by {'rows' if data is row_data else 'columns'}.")
    require(not data.numel() or (is_on_gpu(data) and not is_freed(data)), "A GEMM's operand is not in GPU memory.")


def _product(a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> Any:
    """Returns B times A in fp32, in which tensor cores accumulate."""
    a, b = a.flatten(0, -2).float(), b.flatten(0, -2).float()
    return torch.mm(b.t() if transpose_b else b, a.t() if transpose_a else a)


def _store(product: Any, out: Any, b: Any, bias: Any, bias_gradient: Any) -> None:
    if bias_gradient is not None:
        bias_gradient.copy_(b.flatten(0, -2).float().sum(0))
    elif bias is not None:
        product = product + bias
    out.copy_(product)
