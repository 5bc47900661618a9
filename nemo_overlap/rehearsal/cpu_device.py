"""Stands in for the GPU, so that Megatron's own schedules, buckets and optimizer run on the CPU.

This patches torch for good, so it belongs only in a process that is one rank of a rehearsal.
"""

import functools
import sys
import types
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.tensor_parallel import layers, random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch.overrides import TorchFunctionMode

from nemo_overlap.emulator import streams, weight_gradient
from nemo_overlap.emulator.device import issued
from nemo_overlap.rehearsal import checkpoints, gloo


@functools.cache
def install() -> None:
    enter_thread()
    torch.compiler.set_stance("force_eager")  # Megatron's fused functions would take minutes to compile
    _replace_cuda()
    _replace_kernels()
    checkpoints.install()
    gloo.install()
    count_communication()


def enter_thread() -> None:
    """Does the part of `install` that torch keeps for each thread."""
    torch.set_num_threads(1)
    _CudaIsCpu().__enter__()


def _on_cpu(value: Any) -> Any:
    is_device = isinstance(value, str | torch.device)
    return "cpu" if is_device and str(value).partition(":")[0] == "cuda" else value


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")  # the distributed optimizer compares these names
        kwargs = {key: _on_cpu(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return func(*map(_on_cpu, args), **kwargs)


class _TorchWithoutCuda:
    """The module `torch`, for code that takes `current_device()` for an index, as Megatron 0.21's rotary cache does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, *_: Any) -> Any:
        return torch.device("cpu")


def _replace_cuda() -> None:
    vars(torch.cuda).update(
        streams.CUDA_NAMES,
        current_device=lambda: "cpu",
        synchronize=lambda *_: None,
        get_device_capability=lambda *_: (0, 0),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda _: None, range_pop=lambda: None)
    vars(rotary_pos_embedding).update(torch=_TorchWithoutCuda())
    torch.Tensor.record_stream = lambda *_: None
    torch.nn.Module.cuda = lambda module, device=None: module
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _replace_kernels() -> None:
    apex = types.ModuleType("fused_weight_gradient_mlp_cuda")
    vars(apex).update({name: getattr(weight_gradient, name) for name in weight_gradient.__all__})
    sys.modules[apex.__name__] = layers.fused_weight_gradient_mlp_cuda = apex
    layers._grad_accum_fusion_available = True
    moe_utils.te_general_gemm = None  # Megatron leaves it undefined without TE
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )


def count_communication() -> None:
    def count(owner: Any, name: str, kind: str, timed: bool = True) -> None:
        original = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            asynchronous = kwargs.get("async_op") or not kwargs.get("wait_on_reqs", True)
            timing = "asynchronous" if asynchronous else "blocking"
            label = f"{timing} {kind}" if timed else kind
            issued[label] += 1
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    count(param_and_grad_buffer, "dist_reduce_scatter_func", "gradient reduce-scatters")
    count(param_and_grad_buffer, "dist_all_gather_func", "parameter all-gathers")
    count(layers, "dist_all_gather_func", "tensor-parallel all-gathers")
    count(layers, "dist_reduce_scatter_func", "tensor-parallel reduce-scatters")
    count(p2p_communication.P2PCommunicator, "_communicate", "pipeline exchanges")
    count(token_dispatcher, "all_to_all", "expert all-to-alls")
    count(GPTModel, "build_schedule_plan", "forward passes in expert overlap's schedule", timed=False)
    count(schedules, "drain_embedding_wgrad_compute", "drains of deferred embedding gradients", timed=False)
