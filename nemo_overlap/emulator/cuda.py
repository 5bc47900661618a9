"""Stands in for `torch.cuda`: the device's properties, its memory counters, its generator and CUDA graphs."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import nccl_allocator
from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding
from transformer_engine.pytorch import graph as te_graph
from transformer_engine.pytorch import utils as te_utils

from nemo_overlap.emulator import collectives, streams, tensors
from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require, wait_for_gpu
from nemo_overlap.emulator.memory import USAGE
from nemo_overlap.emulator.patching import replace_names

# Those of NVIDIA's image, by which the libraries choose their code paths.
_CUDA_VERSION = "13.0"
_NCCL_VERSION = (2, 27, 7)
_MULTIPROCESSORS = 132


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Guard(contextlib.nullcontext[None]):
    """A device guard or a memory pool."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _Generator:
    """A CUDA generator. A clone holds a state of its own, and the default one uses the CPU's."""

    def __init__(self, state: Any = None) -> None:
        self._state = state

    def get_state(self) -> Any:
        return torch.get_rng_state() if self._state is None else self._state

    def set_state(self, state: Any) -> None:
        if self._state is None:
            torch.set_rng_state(state)
        else:
            self._state = state

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator().manual_seed(seed).get_state())

    def clone_state(self) -> "_Generator":
        return _Generator(self.get_state())

    def graphsafe_get_state(self) -> "_Generator":
        return self.clone_state()

    def graphsafe_set_state(self, other: "_Generator") -> None:
        self.set_state(other.get_state())


class _Graph:
    """Replays the collectives that it captured. Nothing else, so it serves only where nothing is computed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.collectives: list[collectives.Call] = []

    def register_generator_state(self, generator: Any) -> None:
        require(isinstance(generator, _Generator), f"A graph registers generators, not a {type(generator).__name__}.")

    def replay(self) -> None:
        DEVICE.matmuls += 1
        collectives.LOG.extend(self.collectives)

    def pool(self) -> tuple[int, int]:
        return 0, id(self)


@contextlib.contextmanager
def _capture(graph: _Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    if DEVICE.computes:
        beyond_the_emulator("CUDA graphs that compute")
    DEVICE.graph = graph
    try:
        yield
    finally:
        DEVICE.graph = None


class _TorchWithCuda:
    """The module `torch`, in which a bare index names the GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, name: Any) -> Any:
        return tensors.current_device() if type(name) is int else torch.device(name)


def _set_device(device: Any) -> None:
    DEVICE.index = device if isinstance(device, int) else torch.device(device).index or 0


def _typed_tensor(dtype: Any, values: Any) -> Any:
    return torch.tensor(values, dtype=dtype, device="cuda")


def _device_names() -> dict[str, Any]:
    board = DEVICE.board
    major, minor = board.capability
    properties = SimpleNamespace(
        name=board.name,
        major=major,
        minor=minor,
        total_memory=board.memory_bytes,
        multi_processor_count=_MULTIPROCESSORS,
        uuid="emulated",
    )
    return {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda *_, **__: True),
        **dict.fromkeys(("init", "_lazy_init", "empty_cache", "ipc_collect", "set_stream"), _nothing),
        "_is_in_bad_fork": lambda: False,
        "_lazy_call": lambda call, **_: call(),
        "device": _Guard,
        "device_count": lambda: board.count,
        "current_device": lambda: DEVICE.index,
        "set_device": _set_device,
        "get_device_capability": lambda *_, **__: board.capability,
        "get_device_name": lambda *_, **__: board.name,
        "get_device_properties": lambda *_, **__: properties,
        "synchronize": lambda *_, **__: wait_for_gpu("torch.cuda.synchronize"),
        "FloatTensor": partial(_typed_tensor, torch.float32),
        "IntTensor": partial(_typed_tensor, torch.int32),
        "LongTensor": partial(_typed_tensor, torch.int64),
    }


def _memory_names() -> dict[str, Any]:
    total = DEVICE.board.memory_bytes
    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_, **__: USAGE.live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_, **__: USAGE.peak),
        **dict.fromkeys(("MemPool", "use_mem_pool"), _Guard),
        "reset_peak_memory_stats": _nothing,  # the trace needs the peak of the whole job
        "mem_get_info": lambda *_, **__: (total - USAGE.live, total),
        "memory_stats": lambda *_, **__: defaultdict(int),
    }


def _random_names() -> dict[str, Any]:
    generator = _Generator()
    return {
        **{name: streams.CUDA_NAMES[name] for name in ("get_rng_state", "set_rng_state")},
        **dict.fromkeys(("manual_seed_all", "set_rng_state_all"), _nothing),
        "default_generators": (generator,) * DEVICE.board.count,
        "manual_seed": generator.manual_seed,
        "get_rng_state_all": list,
    }


def install() -> None:
    graph_names = {
        "CUDAGraph": _Graph,
        "graph": _capture,
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": lambda: DEVICE.graph is not None,
    }
    random_names = _random_names()
    replace_names(torch.cuda, streams.CUDA_NAMES | _device_names() | _memory_names() | random_names | graph_names)
    vars(torch.cuda.random).update(random_names)
    # What still reaches this is a real call to CUDA, which nothing above has caught.
    torch.cuda._lazy_init = lambda: beyond_the_emulator(f"torch.cuda.{sys._getframe(1).f_code.co_name}")
    replace_names(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop"), _nothing))
    # They keep tensors by their raw addresses in a graph's pool.
    vars(te_graph).update(_graph_pool_handle=partial(beyond_the_emulator, "Transformer Engine's CUDA graphs"))
    torch.version.cuda = _CUDA_VERSION
    torch.cuda.nccl.version = lambda: _NCCL_VERSION
    torch._C._cuda_clearCublasWorkspaces = _nothing

    # This one compiles C++ against NCCL.
    pools = dict.fromkeys(("create_nccl_mem_pool", "nccl_mem", "MultiGroupMemPoolAllocator"), _Guard)
    replace_names(nccl_allocator, pools | dict.fromkeys(("init", "register_mem_pool"), _nothing))
    # And these two call torch.device(0), which raises where torch was built without CUDA.
    vars(yarn_rotary_pos_embedding).update(torch=_TorchWithCuda())
    canonical = te_utils.canonicalize_device
    replace_names(
        te_utils, {"canonicalize_device": lambda d: tensors.current_device() if type(d) is int else canonical(d)}
    )
