"""Makes a tensor that is on the emulated GPU say so, and lets Python create and move such tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nemo_overlap.emulator import memory
from nemo_overlap.emulator.device import DEVICE, wait_for_gpu
from nemo_overlap.emulator.memory import PLAIN_TYPES, is_on_gpu
from nemo_overlap.emulator.operators import allocating_on_host

_Base = torch._C.TensorBase
_CPU = torch.device("cpu")
_real_device = _Base.device.__get__
_real_deepcopy = torch.Tensor.__deepcopy__
_real_dropout = torch.nn.functional.dropout
_FILLED = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_FROM_VALUES = ("tensor", "as_tensor")  # which they copy from the host
_OTHER_FACTORIES = ("arange", "eye", "empty_strided", "linspace", "logspace", "randperm", "scalar_tensor")


def install() -> None:
    for name in (*_FILLED, *_FROM_VALUES, *_OTHER_FACTORIES):
        setattr(torch, name, _factory(getattr(torch, name), follows_input=name == "as_tensor"))
    for name in _FILLED:
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), follows_input=True))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        setattr(torch.Tensor, name, _factory(getattr(_Base, name), follows_input=True))
    torch._efficientzerotensor = torch.zeros  # it has no storage to mark, so this counts memory that a GPU saves
    replacements = {
        "device": property(lambda tensor: current_device() if is_on_gpu(tensor) else _real_device(tensor)),
        "is_cuda": property(is_on_gpu),
        "is_cpu": property(lambda tensor: not is_on_gpu(tensor) and not memory.is_meta(tensor)),
        "get_device": lambda tensor: DEVICE.index if is_on_gpu(tensor) else -1,
        "to": _to,
        "cpu": lambda tensor, **_: _move(tensor, to_gpu=False, blocking=True),
        "cuda": lambda tensor, device=None, non_blocking=False: _move(tensor, to_gpu=True, blocking=not non_blocking),
        "pin_memory": lambda tensor, *_: tensor,
        "is_pinned": lambda tensor: not is_on_gpu(tensor),
        "record_stream": lambda tensor, stream: None,
        "type": _type,
        "tolist": _tolist,
        "__deepcopy__": _deepcopy,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }
    for name, replacement in replacements.items():
        setattr(torch.Tensor, name, replacement)
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.nbytes = torch.UntypedStorage.size = _storage_bytes
    torch.nn.functional.dropout = _dropout


def current_device() -> Any:
    return _cuda_device(DEVICE.index)


@functools.cache
def _cuda_device(index: int) -> Any:
    return torch.device("cuda", index)


def _names_a_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _factory(create: Callable[..., Any], follows_input: bool) -> Callable[..., Any]:
    @functools.wraps(create)
    def factory(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if device is None and follows_input and source is not None:
            tensor = create(*args, **kwargs)
            return memory.put_on_gpu(tensor) if type(tensor) in PLAIN_TYPES and is_on_gpu(source) else tensor
        if device is None:  # `with torch.device(...)` knows the functions that we replace, and not ours
            device = kwargs["device"] = torch.utils._device.CURRENT_DEVICE
        to_gpu = _names_a_gpu(device)
        if to_gpu:
            kwargs["device"] = _CPU
        with allocating_on_host(not to_gpu):
            tensor = create(*args, **kwargs)
        if not to_gpu or type(tensor) not in PLAIN_TYPES:
            return tensor
        if create.__name__ in _FROM_VALUES and tensor.numel() and not isinstance(kwargs.get("data", source), _Base):
            wait_for_gpu(f"torch.{create.__name__}")
        return _move(tensor, to_gpu=True, blocking=True) if tensor is source else memory.put_on_gpu(tensor)

    return factory


def _move(tensor: Any, to_gpu: bool, blocking: bool) -> Any:
    if is_on_gpu(tensor) == to_gpu or type(tensor) not in PLAIN_TYPES:
        return tensor
    if blocking:
        wait_for_gpu("A blocking copy")
    with allocating_on_host(True):
        copy = tensor.clone()
    return memory.put_on_gpu(copy) if to_gpu else copy


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if "device" in kwargs:
        device = kwargs.pop("device")
    elif args and not isinstance(args[0], torch.dtype):
        device, args = args[0], args[1:]
    else:
        device = None
    if device is None and args and isinstance(args[0], torch.dtype):
        return _Base.to(tensor, *args, **kwargs)
    if device is None or str(device) == "meta":
        return _Base.to(tensor, device, *args, **kwargs)
    non_blocking = kwargs.get("non_blocking") or args[1:2] == (True,)
    return _move(_Base.to(tensor, _CPU, *args, **kwargs), _names_a_gpu(device), blocking=not non_blocking)


def _type(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not is_on_gpu(tensor):
        return _Base.type(tensor, *args, **kwargs)
    return f"torch.cuda.{_Base.type(tensor).rpartition('.')[2]}"


def _tolist(tensor: Any) -> Any:
    if is_on_gpu(tensor):
        wait_for_gpu("tolist")
    return _Base.tolist(tensor)


def _deepcopy(tensor: Any, memo: dict[int, Any]) -> Any:
    if type(tensor) is not torch.Tensor or not is_on_gpu(tensor):
        return _real_deepcopy(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _make_wrapper_subclass(*args: Any, **kwargs: Any) -> Any:
    if _names_a_gpu(kwargs.get("device")):
        kwargs["device"] = _CPU
    return _Base._make_wrapper_subclass(*args, **kwargs)


def _resize(storage: Any, size: int) -> Any:
    """Resizes a storage. On the GPU only the account shrinks, so that a use after free is an error and not a crash."""
    allocation = memory.allocation_of(storage)
    if allocation is None or size > memory.real_bytes(storage):
        torch._C.StorageBase.resize_(storage, size)
    if allocation is not None:
        allocation.resize(size)
    return storage


def _storage_bytes(storage: Any) -> int:
    allocation = memory.allocation_of(storage)
    size: int = memory.real_bytes(storage) if allocation is None else allocation.size
    return size


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Runs dropout with a mask of one byte an element, as CUDA does. The CPU's mask has the input's type."""
    if training and 0 < p < 1 and not inplace and is_on_gpu(input):
        return torch.native_dropout(input, p, True)[0]
    return _real_dropout(input, p, training, inplace)
