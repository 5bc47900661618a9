"""Transformer Engine's userbuffers, and the collectives that a GEMM runs in them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.device import DEVICE, NativeError, issued, require
from nemo_overlap.emulator.memory import new
from nemo_overlap.emulator.native.formats import shape_of
from nemo_overlap.emulator.streams import Stream

__all__ = [
    "CommOverlap",
    "CommOverlapHelper",
    "CommOverlapP2P",
    "bulk_overlap_ag_with_external_gemm",
    "device_supports_multicast",
    "get_stream_priority_range",
    "ubuf_built_with_mpi",
]

GROUP = "userbuffers"


def device_supports_multicast(device: int = -1) -> bool:
    return DEVICE.board.multicast


def ubuf_built_with_mpi() -> bool:
    return False


def get_stream_priority_range(device: int = -1) -> tuple[int, int]:
    return 0, -5


class CommOverlapHelper:
    def __init__(self, world_group: Any = None, intra_node_group: Any = None) -> None:
        require(world_group is not None, "Built without MPI, userbuffers need a process group to start from.")


@functools.cache
def _neighbours(size: int) -> Any:
    """Returns this rank's group of consecutive ranks. Userbuffers join those, whatever groups Megatron has made."""
    return dist.new_subgroups(size, backend="gloo")[0]


def _require_fit(shape: Sequence[int], buffer: Any) -> None:
    if math.prod(shape) != buffer.numel():
        raise NativeError(f"A tensor of the shape {list(shape)} does not fit a userbuffer of {list(buffer.shape)}.")


class CommOverlap:
    """A buffer for a whole gathered tensor, of which each of `tp_size` ranks owns one chunk."""

    _method = "pipelined"

    def __init__(
        self, shape: Sequence[int], dtype: Any, helper: Any, tp_size: int, atomic_gemm: bool = False, **tuning: Any
    ) -> None:
        require(len(shape) == 2, f"A userbuffer has two dimensions, not {list(shape)}.")
        require(dist.get_world_size() % tp_size == 0, f"Userbuffers cannot split the ranks into groups of {tp_size}.")
        self._atomic_gemm = atomic_gemm
        self._chunk_rows = shape[0] // tp_size
        self._data = new(shape, dtype)
        self._own_chunk = self._data.narrow(0, dist.get_rank() % tp_size * self._chunk_rows, self._chunk_rows)
        self._group = _neighbours(tp_size) if DEVICE.computes else None

    def is_fp8_ubuf(self) -> bool:
        return bool(self._data.element_size() == 1)

    def is_atomic_gemm(self) -> bool:
        return self._atomic_gemm

    def is_p2p_overlap(self) -> bool:
        return isinstance(self, CommOverlapP2P)

    def get_communication_stream(self) -> tuple[Stream, Stream]:
        return Stream(), Stream()

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> Any:
        data = self._own_chunk if local_chunk else self._data
        if shape is None:
            shape = data.shape
        _require_fit(shape, data)
        with torch._C._DisableTorchDispatch():
            return data.view(tuple(shape)).data  # the real one shares no version counter either

    def copy_into_buffer(self, input: Any, local_chunk: bool = False) -> None:
        target = self.get_buffer(local_chunk, input.shape)
        require(input.element_size() == target.element_size(), f"{input.dtype} data for a {target.dtype} userbuffer.")
        if DEVICE.computes:
            target.view(input.dtype).copy_(input)

    def all_gather(self, operand_shape: Sequence[int] | None, bulk: bool) -> None:
        """Fills the other ranks' chunks. Unless in bulk, the buffer is the GEMM's operand."""
        require(bulk or self.is_p2p_overlap(), "Only a ring exchange can gather the operand of its own GEMM.")
        _require_fit(operand_shape or self._data.shape, self._data)
        self._note("all_gather", bulk)
        if DEVICE.computes:
            dist.all_gather_into_tensor(self._data.view(-1), self._own_chunk.flatten().clone(), group=self._group)

    def reduce_scatter(self, product: Any, output: Any) -> None:
        """Reduce-scatters the GEMM's `product` into `output`. In bulk there is none, and it reduces the buffer."""
        whole = self._data if product is None else product
        _require_fit(shape_of(whole), self._data)
        own = self._own_chunk
        if product is not None or self.is_fp8_ubuf():
            require(output is not None, "A userbuffer's reduce-scatter has no output.")
            require(output.numel() == own.numel(), f"An output of {list(output.shape)} for a chunk {list(own.shape)}.")
            own = output
        self._note("reduce_scatter", bulk=product is None)
        if DEVICE.computes:
            reduced = torch.empty(own.numel(), dtype=torch.float32)
            dist.reduce_scatter_tensor(reduced, whole.float().flatten(), group=self._group)
            own.copy_(reduced.view(own.shape))

    def _note(self, operation: str, bulk: bool) -> None:
        method = "bulk" if bulk else self._method
        issued[f"{method} userbuffer {operation.replace('_', '-')}s"] += 1
        collectives.record(GROUP, operation, self._data.nbytes, overlapped=True)


class CommOverlapP2P(CommOverlap):
    _method = "ring"

    def __init__(
        self, shape: Sequence[int], dtype: Any, helper: Any, tp_size: int, comm_type: Any, **rest: Any
    ) -> None:
        super().__init__(shape, dtype, helper, tp_size, **rest)
        if comm_type.name == "RS":  # each other rank's partial sum lands in a chunk of its own
            self._received = new(((tp_size - 1) * self._chunk_rows, shape[1]), dtype)


def bulk_overlap_ag_with_external_gemm(buffer: CommOverlap, send_stream: Stream, receive_stream: Stream) -> None:
    buffer.all_gather(None, bulk=True)
