"""The emulated GPU of this process, and the two ways in which a call to it can fail."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NoReturn


class NativeError(RuntimeError):
    """A call that the real native code would refuse too, so the job is at fault."""


class EmulatorLimit(NotImplementedError):
    """A call that a GPU may well take, and the emulator cannot. It says nothing about the job."""


@dataclass(frozen=True)
class Board:
    """A GPU as the driver would report it."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int
    count: int
    multicast: bool = True


@dataclass
class Device:
    board: Board = field(default_factory=lambda: Board("none", (0, 0), 0, 0))
    computes: bool = True  # False: large tensors have a shape and no values
    index: int = 0
    matmuls: int = 0  # launched so far; a collective is hidden if this rises while it is under way
    native_calls: set[str] = field(default_factory=set)  # the names of all so far
    operand_kinds: set[str] = field(default_factory=set)  # the classes of all that GEMMs have read
    graph: Any = None  # the CUDA graph that is being captured
    written: set[int] | None = None  # while an optimizer steps, the addresses of the tensors that it changes
    limits: list[str] = field(default_factory=list)  # kept, because a library may catch the exception


DEVICE = Device()

issued: Counter[str] = Counter()
"""The communication that this rank has started, by kind, for the summary of a rehearsal."""


def require(condition: Any, rule: str) -> None:
    """Makes one of the native code's checks, and raises NativeError if it fails."""
    if not condition:
        raise NativeError(rule)


def beyond_the_emulator(what: str) -> NoReturn:
    message = f"The emulated GPU lacks {what}."
    DEVICE.limits.append(message)
    raise EmulatorLimit(message)


def wait_for_gpu(what: str) -> None:
    require(DEVICE.graph is None, f"{what} waits for the GPU, which CUDA forbids while a graph is being captured.")


def note_written(tensors: list[Any]) -> None:
    if DEVICE.written is not None:
        DEVICE.written.update(tensor.data_ptr() for tensor in tensors)
