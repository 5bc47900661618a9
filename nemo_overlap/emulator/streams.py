"""CUDA's streams, events and random state, for the emulated GPU and for a plain rehearsal alike.

On the CPU everything has finished by the time that it returns, so there is never anything to wait for.
"""

import contextlib
from typing import Any

import torch

from nemo_overlap.emulator.device import wait_for_gpu


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None:
        wait_for_gpu("Event.synchronize")

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1.0  # callers divide by it


class Stream:
    cuda_stream = 0
    priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_stream(self, other: "Stream") -> None: ...
    def wait_event(self, event: Event) -> None: ...

    def synchronize(self) -> None:
        wait_for_gpu("Stream.synchronize")

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def __enter__(self) -> "Stream":
        _entered.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _entered.pop()


_DEFAULT = Stream()
_entered = [_DEFAULT]


def on_side_stream() -> bool:
    return _entered[-1] is not _DEFAULT


def _use(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return stream or contextlib.nullcontext()  # Megatron enters one of these twice


CUDA_NAMES = {
    "Event": Event,
    "Stream": Stream,
    "stream": _use,
    "current_stream": lambda *_, **__: _entered[-1],
    "default_stream": lambda *_, **__: _DEFAULT,
    # Operators draw from the CPU's generator, so that is the GPU's too.
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
}
"""By name in `torch.cuda`."""
