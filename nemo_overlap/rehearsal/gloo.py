"""Makes gloo act as NCCL does, where a job relies on it."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_Gloo = dist.ProcessGroupGloo


def install() -> None:
    vars(distributed_c10d).update(ProcessGroupGloo=_OneThread("ProcessGroupGloo", (), {}))
    _gather_uneven_lengths()
    _time_out_sends_and_receives()


class _OneThread(type):
    """Makes groups with one worker thread, which runs their calls in turn. They are still of gloo's own class.

    gloo's usual two write the name of the last finished call to one string without a lock, which corrupts the heap.
    """

    def __call__(cls, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        options, interfaces = _Gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "")
        devices = [_Gloo.create_device(interface=name) for name in interfaces.split(",") if name]
        options._devices, options._threads, options._timeout = devices or [_Gloo.create_default_device()], 1, timeout
        return _Gloo(store, rank, size, options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Gloo)


def _gather_uneven_lengths() -> None:
    """Experts that are split over ranks gather a different number of tokens from each."""
    gather_equals = dist.all_gather

    def all_gather(
        tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if all(each.shape == tensor.shape for each in tensor_list):
            return gather_equals(tensor_list, tensor, group, async_op)
        padded = tensor.new_zeros(max(map(len, tensor_list)), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        gathered = [torch.empty_like(padded) for _ in tensor_list]
        gather_equals(gathered, padded, group)
        for output, received in zip(tensor_list, gathered, strict=True):
            output.copy_(received[: len(output)])
        return None

    vars(dist).update(all_gather=all_gather)


def _time_out_sends_and_receives() -> None:
    """In gloo they keep the timeout that their group was made with, and so would ignore `step_timeout_s`."""
    work_class: Any = dist.Work
    wait = work_class.wait

    def wait_as_long_as_now_allowed(work: Any, timeout: timedelta | None = None) -> Any:
        world: Any = dist.group.WORLD
        return wait(work, timeout or world._get_backend(torch.device("cpu")).options._timeout)

    work_class.wait = wait_as_long_as_now_allowed
