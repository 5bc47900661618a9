"""Runs PyTorch's operators on the emulated GPU: for real, or only far enough to check and allocate their outputs."""

import contextlib
import enum
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_overlap.emulator import collectives, memory
from nemo_overlap.emulator.device import DEVICE, note_written, require, wait_for_gpu
from nemo_overlap.emulator.memory import PLAIN_TYPES, has_values, is_meta

_aten = torch.ops.aten
_META = torch.device("meta")
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_empty_strided = torch.empty_strided
_MATMULS = ("mm", "bmm", "addmm", "baddbmm", "_scaled_dot_product_flash_attention")
_READ_BY_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "is_pinned", "is_same_size", "set_")
# Marked as views, and may copy. They arrive whole where autograd is off, as inside a quantized tensor's operators.
_VIEWS_OR_COPIES = ("to", "contiguous", "reshape")
_TE_OPERATORS = "te_moe"  # their bodies are Python around kernels, and must run as the rest of its Python does
_OUTGROW_THEIR_INPUTS = ("embedding", "index_select", "repeat", "mm", "bmm", "cat", "stack", "slice_backward")


class _Kind(enum.Enum):
    VIEW = enum.auto()
    COLLECTIVE = enum.auto()
    FACTORY = enum.auto()  # reads no tensor's values
    READ_BY_THE_HOST = enum.auto()
    IN_PLACE = enum.auto()
    NEW = enum.auto()


@functools.cache
def _classify(operator: Any) -> tuple[_Kind, str]:
    schema = operator._schema
    name = schema.name.partition("::")[2]
    if operator.namespace == "c10d":
        return _Kind.COLLECTIVE, name
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name in _UNMARKED_VIEWS
    if is_view or operator.namespace == "profiler":
        return _Kind.VIEW, name
    if name in _READ_BY_THE_HOST:
        return _Kind.READ_BY_THE_HOST, name
    if schema.is_mutable:
        return _Kind.IN_PLACE, name
    reads_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
    if not reads_tensors or name.startswith("new_") or name.endswith("_like"):
        return _Kind.FACTORY, name
    return _Kind.NEW, name


def _flash_attention(query: Any, key: Any, value: Any, *dropout_and_mask: Any, scale: float | None = None) -> Any:
    output, log_sum = _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, *dropout_and_mask, scale=scale
    )
    # Offsets of packed sequences, random state, and a mask.
    unused = [memory.blank([size], torch.int64) for size in (0, 0, 2, 1, 0)]
    return output, log_sum, *unused[:2], query.shape[2], key.shape[2], *unused[2:]


def _flash_attention_backward(*args: Any, scale: float | None = None) -> Any:
    tensors, dropout_and_mask = args[:6], args[10:12]
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, *dropout_and_mask, scale=scale)


# For the operators of our own context-parallel attention, which exist only on CUDA.
_CPU_KERNELS: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_flash_attention_backward": _flash_attention_backward,
}


class Operators(TorchDispatchMode):
    """Runs each operator on CPU tensors, and marks the outputs that are on the GPU.

    An output is on the GPU if an input is, or if no Python asked for the host.
    """

    on_host = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard would slow every operator

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE) is not None:  # DTensor infers its shapes so
            return operator(*args, **kwargs)
        if types and any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented  # a DTensor or a quantized tensor unwraps itself, and comes back
        kind, name = _classify(operator)
        if name in _VIEWS_OR_COPIES:
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.namespace == _TE_OPERATORS:
            with self:
                return OPDEFS[operator._schema.name]._init_fn(*args, **kwargs)
        if kind is _Kind.VIEW:
            return _view(operator, name, args, kwargs)
        if kind is _Kind.COLLECTIVE:
            return collectives.run(operator, args, kwargs)

        inputs = tensors_in((*args, *kwargs.values()))
        if kwargs.get("device") == _META or (inputs and is_meta(inputs[0]) and "device" not in kwargs):
            return operator(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        on_gpu = not self.on_host and (not inputs or any(memory.is_on_gpu(t) or is_meta(t) for t in inputs))
        if kind is not _Kind.FACTORY and any(map(memory.is_freed, inputs)):
            require(False, f"{name} was given a tensor whose memory has been freed.")
        if on_gpu and (kind is _Kind.READ_BY_THE_HOST or (DEVICE.graph and _waits(name, args, kwargs))):
            wait_for_gpu(name)
        if kind is _Kind.IN_PLACE:
            note_written(tensors_in(args[:1]))
        elif name in _MATMULS:
            DEVICE.matmuls += 1

        if DEVICE.computes or kind is _Kind.READ_BY_THE_HOST:
            result = _CPU_KERNELS.get(name, operator)(*args, **kwargs)
        else:
            result = _without_large_values(operator, kind, name, inputs, args, kwargs)
        if on_gpu and kind is not _Kind.IN_PLACE:
            for output in tensors_in((result,)):
                memory.put_on_gpu(output)
        return result


@contextlib.contextmanager
def allocating_on_host(on_host: bool) -> Iterator[None]:
    before, Operators.on_host = Operators.on_host, on_host
    try:
        yield
    finally:
        Operators.on_host = before


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _waits(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether these arguments make the host wait: to copy to or from it, or to learn the output's size."""
    tensors = tensors_in(args)
    if not all(tensor.numel() for tensor in tensors):
        return False
    if name == "copy_":
        return len(set(map(memory.is_on_gpu, tensors))) > 1 and not any(args[2:])  # which say non_blocking
    if name in ("index", "index_put", "index_put_"):
        indices = tensors_in(args[1])
        is_masked_fill = name != "index" and len(indices) == 1 and args[2].numel() == 1
        has_mask = any(each.dtype == torch.bool for each in indices)
        return not all(map(memory.is_on_gpu, indices)) or (has_mask and not is_masked_fill)
    if name == "repeat_interleave":
        by_a_number = len(args) > 1 and isinstance(args[1], int)
        return not by_a_number and kwargs.get("output_size") is None
    return False


def _view(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    result = operator(*args, **kwargs)
    if name == "resize_" and (allocation := memory.allocation_of(memory.storage_of(result))):
        allocation.resize(memory.real_bytes(memory.storage_of(result)))
    return result


def _without_large_values(
    operator: Any, kind: _Kind, name: str, inputs: list[Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    if name == "topk":
        return _even_topk(_planned(operator, args, kwargs), args[0], *args[2:3])
    if kind is _Kind.FACTORY or all(has_values(tensor.numel(), tensor.dtype) for tensor in inputs):
        if kind is not _Kind.FACTORY and name not in _OUTGROW_THEIR_INPUTS:
            if inputs and inputs[0].numel() > memory.SMALL:
                memory.release_free_pages()
            return _CPU_KERNELS.get(name, operator)(*args, **kwargs)
        outputs = tensors_in((_planned(operator, args, kwargs),))
        if "empty" not in name and all(has_values(output.numel(), output.dtype) for output in outputs):
            return operator(*args, **kwargs)
    planned = _planned(operator, args, kwargs)
    if kind is _Kind.IN_PLACE:
        return None if planned is None else kwargs.get("out", args[0])
    return _map_tensors(_blank_like, planned)


def _even_topk(planned: Any, scores: Any, dimension: int = -1) -> tuple[Any, Any]:
    """Stands in for topk. It takes the places in turn, so that every expert gets the same number of tokens."""
    values, indices = map(_blank_like, planned)
    if has_values(indices.numel(), indices.dtype) and indices.numel():
        chosen = indices.movedim(dimension, -1)
        chosen.copy_(_aten.arange(indices.numel()).view(chosen.shape) % scores.shape[dimension])
    return values, indices


def _blank_like(planned: Any) -> Any:
    return memory.blank(planned.shape, planned.dtype, planned.stride())


_plans: dict[Any, Any] = {}


def _planned(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the result on the meta device, whose kernels make the real ones' checks. They are slow, so it caches."""
    key = (operator, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())))
    if key not in _plans:
        on_meta = {name: _map_tensors(_on_meta, value) for name, value in kwargs.items()}
        if any(argument.name == "device" for argument in operator._schema.arguments):
            on_meta["device"] = _META
        _plans[key] = operator(*_map_tensors(_on_meta, args), **on_meta)
    return _plans[key]


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 and 1.0 promote differently


def _on_meta(tensor: Any) -> Any:
    return _empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _map_tensors(function: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        mapped = [_map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return value
