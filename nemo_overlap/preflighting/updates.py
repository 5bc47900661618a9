"""Finds the trainable weights that training would leave as they are. No values are needed for that."""

from functools import partial
from typing import Any

from megatron.core.utils import get_attr_wrapped_model
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nemo_overlap.emulator.device import DEVICE
from nemo_overlap.emulator.memory import USAGE


class WeightUpdates:
    """Watches which of a model's weights are updated.

    A weight is updated if the backward pass reaches it, and an optimizer's step writes to this rank's share.
    """

    def __init__(self, chunks: list[Any]) -> None:
        self.stepped = False
        self.new_state_bytes = 0  # what the optimizers have allocated in their steps
        self.peak_without_state = 0  # of memory, before the first optimizer stepped
        self._state_bytes_before = 0
        self._weights = {name: weight for name, weight in _named_weights(chunks).items() if weight.requires_grad}
        self._without_gradient = dict.fromkeys(self._weights)
        self._unwritten: list[Any] = []
        for name, weight in self._weights.items():
            weight.register_hook(partial(self._got_gradient, name))
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def stale(self) -> list[str]:
        """Returns the names of the trainable weights that were not updated."""
        names = {id(weight): name for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            names[id(getattr(weight, "main_param", weight))] = name
        unwritten = [self._name_of(share, names) for share in self._unwritten]
        return list(dict.fromkeys([*self._without_gradient, *unwritten]))

    def _got_gradient(self, name: str, gradient: Any) -> None:
        self._without_gradient.pop(name, None)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        DEVICE.written = set()
        if not self.stepped:
            self.peak_without_state = USAGE.peak
        self._state_bytes_before = _state_bytes(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        written, DEVICE.written = DEVICE.written, None
        if written is None:  # it only wraps the optimizer that has just stepped
            return
        shares = [share for group in optimizer.param_groups for share in group["params"] if _local(share).numel()]
        if shares:
            self.stepped = True
        self.new_state_bytes += _state_bytes(optimizer) - self._state_bytes_before
        self._unwritten += [share for share in shares if _local(share).data_ptr() not in written]

    def _name_of(self, share: Any, names: dict[int, str]) -> str:
        weight = getattr(share, "orig_param", share)  # FSDP's shares know theirs
        return names.get(id(weight), f"one of the shape {list(share.shape)}")


def _state_bytes(optimizer: Any) -> int:
    values = [_local(value) for state in optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if getattr(value, "is_cuda", False))


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _named_weights(chunks: list[Any]) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for index, chunk in enumerate(chunks):
        # Between steps, FSDP's modules show sharded stand-ins for the weights that the passes use.
        sharded = next((module for module in chunk.modules() if "raw_param" in vars(module)), None)
        model = get_attr_wrapped_model(chunk, "post_process", return_model_obj=True)
        named = sharded.raw_param.items() if sharded else model.named_parameters()
        prefix = f"chunk {index}'s " if len(chunks) > 1 else ""
        weights |= {prefix + name.removeprefix("module."): weight for name, weight in named}
    return weights
