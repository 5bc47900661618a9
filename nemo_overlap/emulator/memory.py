"""The emulated GPU's memory. A tensor is on the GPU if its storage carries an Allocation, and those are the trace."""

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
SMALL = 2**17
"""The most elements of a tensor that always holds values, so that losses, norms and counts can be read."""
_LARGEST_INDEX = 2**22  # elements; token ids, masks and routing maps steer the Python around them
_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)
_BLOCK_BYTES = 512  # the caching allocator rounds up to this
_LARGEST_MALLOC = 2**30  # Linux refuses one block that is larger than the machine's memory
_MAP_NORESERVE = 0x4000
_RELEASE_EVERY = 16
_releases = itertools.count()

# Taken before the emulator replaces them.
storage_of = torch._C.TensorBase.untyped_storage
is_meta = torch._C.TensorBase.is_meta.__get__
real_bytes = torch._C.StorageBase.nbytes
_empty, _empty_strided = torch.empty, torch.empty_strided


@dataclass
class Usage:
    """The GPU memory in use, in bytes."""

    live: int = 0
    peak: int = 0
    fused_depth: int = 0  # above 0 inside a function that torch.compile would have made one kernel

    def update_peak(self) -> None:
        if self.live > self.peak and not self.fused_depth:
            self.peak = self.live


USAGE = Usage()


class Allocation:
    __slots__ = ("size",)

    def __init__(self, size: int) -> None:
        self.size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        USAGE.live += _rounded(size) - _rounded(self.size)
        self.size = size
        USAGE.update_peak()

    def __del__(self) -> None:
        if USAGE is not None:  # as the interpreter ends
            self.resize(0)


def _rounded(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def allocation_of(storage: Any) -> Allocation | None:
    allocation: Allocation | None = storage.__dict__.get("_allocation")
    return allocation


def is_on_gpu(tensor: Any) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return "_allocation" in storage_of(tensor).__dict__
    with torch._C.DisableTorchFunctionSubclass():
        if is_meta(tensor) or hasattr(tensor, "fake_mode"):
            return False
    # A DTensor is where its shard is. Transformer Engine's quantized tensors exist only on a GPU.
    return is_on_gpu(tensor._local_tensor) if hasattr(tensor, "_local_tensor") else True


def is_freed(tensor: Any) -> bool:
    """Returns whether the tensor's storage was resized to nothing, as FSDP does with weights that it has used."""
    allocation = allocation_of(storage_of(tensor))
    return allocation is not None and allocation.size == 0 and tensor.numel() > 0


def put_on_gpu(tensor: Any) -> Any:
    if not is_meta(tensor):
        storage = storage_of(tensor)
        if "_allocation" not in storage.__dict__:
            storage._allocation = Allocation(real_bytes(storage))
    return tensor


def has_values(elements: int, dtype: Any) -> bool:
    return DEVICE.computes or elements <= SMALL or (elements <= _LARGEST_INDEX and dtype in _INDEX_TYPES)


def blank(shape: Sequence[int], dtype: Any, stride: Sequence[int] | None = None) -> Any:
    """Returns a new tensor on the host. Without values its pages are never touched, and so it takes no memory."""
    elements = torch.Size(shape).numel()
    if elements * dtype.itemsize > _LARGEST_MALLOC and not DEVICE.computes:
        pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        storage = storage_of(torch.frombuffer(pages, dtype=dtype))
        return _empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride or ())
    if stride is None:
        tensor = _empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = _empty_strided(shape, stride, dtype=dtype, device="cpu")
    if has_values(elements, dtype):
        tensor.fill_(1 if dtype.is_floating_point else 0)  # safe to divide by, and safe to index with
    return tensor


def release_free_pages() -> None:
    """Hands back the pages that large index tensors have written to. Each lands elsewhere in a heap of many GB."""
    if next(_releases) % _RELEASE_EVERY == 0 and sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def new(shape: Sequence[int], dtype: Any) -> Any:
    """Returns a new tensor on the GPU, for a native function's output."""
    return put_on_gpu(blank(tuple(shape), dtype))


def new_like(tensor: Any) -> Any:
    return new(tensor.shape, tensor.dtype)


def fuse(function: Any = None, **options: Any) -> Any:
    """Stands in for torch.compile. The function runs as it is written, but its temporaries do not count as memory."""
    if function is None:
        return fuse
    return function if isinstance(function, torch.nn.Module) else _fused(function)


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        USAGE.fused_depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            USAGE.fused_depth -= 1
            USAGE.update_peak()

    return fused
