"""Stands in for NCCL's operations: checks each, and then has gloo run it, or answers as if all ranks were alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.utils._pytree import tree_leaves

from nemo_overlap.emulator import memory, streams
from nemo_overlap.emulator.device import DEVICE, require

_OPERATIONS = {
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "recv": "receive",
}
_NEED_CONTIGUOUS = ("all_reduce", "broadcast", "all_gather", "all_to_all")
_PREMULTIPLIED_SUM, _AVERAGE = int(dist.ReduceOp.PREMUL_SUM), int(dist.ReduceOp.AVG)
_make_premultiplied_sum = dist._make_nccl_premul_sum
_factors: list[Any] = []

claimed_backends: dict[str, str] = {}
"""By group name: the backend that was asked for, whichever one is behind it."""


@dataclass
class Call:
    group: str  # Megatron's description of it
    operation: str
    size: int  # in bytes, of the larger side
    overlapped: bool | None  # None: it was put on a stream of its own, and streams are not modelled


LOG: list[Call] = []
"""Every call among two or more ranks. Kept only where nothing is computed."""


class _Work(FakeWork):
    """Calls `finish` at the first wait. NCCL allows a second, on which gloo would hang."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = finish
        _under_way.add(self)  # or the caller would get a plain Work back

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if self in _under_way:
            _under_way.remove(self)
            self._finish()
        return True


_under_way: set[_Work] = set()


def record(group: str, operation: str, size: int, overlapped: bool | None) -> Call:
    call = Call(group, operation, size, overlapped)
    if not DEVICE.computes:
        log = DEVICE.graph.collectives if DEVICE.graph else LOG
        log.append(call)
    return call


def settle() -> None:
    """Judges the calls that nobody has waited for."""
    for work in list(_under_way):
        work.wait()


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Checks and runs one of c10d's operators. Those that have two sides take the output first."""
    names, defaults, operation = _describe(operator)
    arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    sides = [[leaf for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)] for side in args[:2]]
    if operation != "barrier":
        _check(operation, group, sides)
    if DEVICE.computes:
        return _run_on_gloo(operator, operation, arguments)

    if operation == "all_gather":
        _gather_from_equals(sides[0], sides[1], group.size())
    work = FakeWork()
    if group.size() > 1 and operation != "barrier":
        size = max(sum(tensor.nbytes for tensor in side) for side in sides)
        call = record(group.group_desc, operation, size, overlapped=False)
        if arguments.get("async_op", True):
            work = _Work(partial(_judge, call, DEVICE.matmuls))
        elif streams.on_side_stream():
            call.overlapped = None
    returns = len(operator._schema.returns)
    if returns == 0:
        return None
    return (args[0], work.boxed()) if returns == 2 else work.boxed()


@cache
def _describe(operator: Any) -> tuple[list[str], dict[str, Any], str]:
    arguments = operator._schema.arguments
    name = operator._schema.name.partition("::")[2].strip("_")
    defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    operation = next((ours for theirs, ours in _OPERATIONS.items() if name.startswith(theirs)), name)
    return [argument.name for argument in arguments], defaults, operation


def _check(operation: str, group: Any, sides: list[list[Any]]) -> None:
    tensors = [tensor for side in sides for tensor in side]
    if claimed_backends.get(group.group_name) == "nccl":
        require(all(map(memory.is_on_gpu, tensors)), f"NCCL's {operation} was given a tensor that is on the host.")
        if operation in _NEED_CONTIGUOUS:
            sent = sides[1] or sides[0]
            require(all(each.is_contiguous() for each in sent), f"NCCL's {operation} sends only contiguous tensors.")
    require(not any(map(memory.is_freed, tensors)), f"{operation} was given a tensor whose memory has been freed.")
    if operation in ("all_gather", "reduce_scatter"):
        part, whole = sorted(sum(tensor.numel() for tensor in side) for side in sides)
        require(whole == part * group.size(), f"{operation} on {group.size()} ranks of {part} elements and {whole}.")


def _judge(call: Call, matmuls_at_start: int) -> None:
    call.overlapped = DEVICE.matmuls > matmuls_at_start


def _run_on_gloo(operator: Any, operation: str, arguments: dict[str, Any]) -> Any:
    if operation == "send":  # gloo reads it later, and Megatron frees an output as soon as NCCL has it
        arguments["tensors"] = [tensor.detach().clone() for tensor in arguments["tensors"]]
    if "reduce_op" in arguments and arguments["reduce_op"].op() == _PREMULTIPLIED_SUM:  # gloo lacks it
        _premultiply(arguments)
    elif operation == "all_reduce" and arguments["reduce_op"].op() == _AVERAGE and _has_integers(arguments):
        return _average_integers(operator, arguments)
    result = operator(**arguments)
    if operation in ("send", "receive"):
        return _Work(dist.Work.unbox(result).wait).boxed()
    return _finished(result) if streams.on_side_stream() and result is not None else result


def _has_integers(arguments: dict[str, Any]) -> bool:
    return not arguments["tensors"][0].is_floating_point()


def _average_integers(operator: Any, arguments: dict[str, Any]) -> Any:
    """NCCL rounds their mean towards zero, and gloo refuses it."""
    result = _finished(operator(**arguments | {"reduce_op": torch.classes.c10d.ReduceOp()}))  # a sum
    for tensor in arguments["tensors"]:
        tensor.div_(dist.ProcessGroup.unbox(arguments["process_group"]).size(), rounding_mode="trunc")
    return result


def _finished(result: Any) -> Any:
    """Waits for an operator's work. A stream runs its calls in turn, and gloo's threads would run them at once."""
    *tensors, work = result if isinstance(result, tuple) else (result,)
    dist.Work.unbox(work).wait()
    done = FakeWork().boxed()
    return (*tensors, done) if tensors else done


def premultiplied_sum(factor: Any) -> Any:
    """Makes NCCL's operation and notes its factor, which an operator's argument no longer shows."""
    _factors[:] = [factor]
    return _make_premultiplied_sum(factor)


def _premultiply(arguments: dict[str, Any]) -> None:
    """Turns NCCL's sum of scaled tensors into a plain sum."""
    for name in arguments.keys() & {"tensors", "inputs", "input_tensor", "input_tensors"}:
        for tensor in tree_leaves(arguments[name]):
            tensor.detach().mul_(_factors[-1])
    arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum


def _gather_from_equals(outputs: list[Any], inputs: list[Any], ranks: int) -> None:
    if len(outputs) != len(inputs):  # a list with one output for each rank
        inputs, ranks = inputs * ranks, 1
    for output, own in zip(outputs, inputs, strict=True):
        if output.numel() and memory.has_values(output.numel(), output.dtype):
            output.detach().copy_(own.detach().reshape(-1).repeat(ranks).view(output.shape))
