"""Stands in for NCCL's process groups: with gloo between real ranks, or with no other rank at all."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_overlap.emulator.collectives import claimed_backends, premultiplied_sum
from nemo_overlap.emulator.device import DEVICE
from nemo_overlap.emulator.patching import replace_names

_real_init, _real_new_group, _real_barrier = dist.init_process_group, dist.new_group, dist.barrier


class _ProcessGroupNCCL:
    @staticmethod
    def Options(**options: Any) -> Any:
        return SimpleNamespace(config=SimpleNamespace(), **options)


def _backend() -> str:
    return "gloo" if DEVICE.computes else "fake"


def _init_process_group(backend: str = "nccl", **options: Any) -> None:
    if not DEVICE.computes:
        options["store"] = FakeStore()
    _real_init(_backend(), **options)
    claimed_backends[dist.group.WORLD.group_name] = backend


def _new_group(
    ranks: Any = None, timeout: Any = None, backend: Any = None, pg_options: Any = None, **others: Any
) -> Any:
    group = _real_new_group(ranks, timeout, _backend(), **others)
    if isinstance(group, dist.ProcessGroup):  # this rank is in it
        claimed_backends[group.group_name] = str(backend or _get_backend())
    return group


def _get_backend(group: Any = None) -> str:
    return claimed_backends[(group or dist.group.WORLD).group_name]


def _gather_from_equals(gathered: list[Any] | None, own: Any) -> None:
    if gathered:
        gathered[:] = [own] * len(gathered)


def install() -> None:
    names = {
        "init_process_group": _init_process_group,
        "new_group": _new_group,
        "get_backend": _get_backend,
        "is_nccl_available": lambda: True,
        "_make_nccl_premul_sum": premultiplied_sum,
        "ProcessGroupNCCL": _ProcessGroupNCCL,
        "barrier": lambda group=None, async_op=False, **_: _real_barrier(group, async_op),
    }
    if DEVICE.computes:  # objects travel as bytes, in tensors that NCCL wants on the GPU
        distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
    else:
        names |= {
            "all_gather_object": lambda object_list, obj, *_, **__: _gather_from_equals(object_list, obj),
            "gather_object": lambda obj, object_gather_list=None, *_, **__: _gather_from_equals(
                object_gather_list, obj
            ),
            "broadcast_object_list": lambda *_, **__: None,
        }
        distributed_c10d._set_pg_timeout = lambda *_: None
    replace_names(dist, names)
    distributed_c10d.new_group = _new_group
