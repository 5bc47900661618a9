"""Tells a rank's own failure from the one that it gets because another rank failed."""

import re
from collections.abc import Iterator

# The rank's own.
EXCEPTION, OUT_OF_MEMORY, NAN = "exception", "out_of_memory", "nan"
# A victim's.
TIMED_OUT, LOST_PEER = "timed_out", "lost_peer"
# It was told to end.
INTERRUPTED = "interrupted"

OWN_FAULTS = (EXCEPTION, OUT_OF_MEMORY, NAN)
VICTIMS = (TIMED_OUT, LOST_PEER)

_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc"
)
_NOT_FINITE = re.compile(r"found (NaN|Inf) in local")  # Megatron's checks of the gradients and the loss
_COMMUNICATION = re.compile(r"gloo|NCCL|nccl")
_TIMED_OUT = re.compile(r"Timed out|[Tt]imeout|timed out")
_LOST_PEER = re.compile(
    r"closed by (remote )?peer|reset by peer|Read error|Broken pipe|Socket (unexpectedly )?closed|pair clos"
    r"|Connection was likely closed|remote process exited|communicator was aborted"
)


def kind_of(exception: BaseException, rank: int) -> str:
    chain = list(_chain(exception))
    for each in chain:
        if isinstance(each, MemoryError) or _NO_MEMORY.search(str(each)):
            return OUT_OF_MEMORY
        if _NOT_FINITE.search(str(each)):
            return NAN
    first = chain[-1]  # what follows may only be clean-up that needs the other ranks
    if isinstance(first, KeyboardInterrupt) or (isinstance(first, SystemExit) and not first.code):
        return INTERRUPTED
    if "is killed by signal: Terminated" in str(first):  # the signal that ends a job reaches its data loaders too
        return INTERRUPTED
    # torch's checkpointing raises one rank's error on all of them.
    if isinstance(failures := getattr(first, "failures", None), dict) and rank not in failures:
        return LOST_PEER
    return _as_victim(first) or EXCEPTION


def kind_of_abort(message: str) -> str:
    """Judges the error on which NCCL's watchdog thread ended a rank. Python never sees it."""
    if _NO_MEMORY.search(message):
        return OUT_OF_MEMORY
    if _LOST_PEER.search(message):
        return LOST_PEER
    return EXCEPTION if message.startswith("CUDA error") or not _TIMED_OUT.search(message) else TIMED_OUT


def _as_victim(exception: BaseException) -> str | None:
    """A reset connection to a data server is the rank's own trouble, so the text alone does not decide."""
    text = str(exception)
    of_torch = type(exception).__module__.startswith("torch.distributed") or _COMMUNICATION.search(text)
    if not (isinstance(exception, RuntimeError) and of_torch):
        return None
    if _LOST_PEER.search(text):
        return LOST_PEER
    return TIMED_OUT if _TIMED_OUT.search(text) else None


def _chain(exception: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        yield exception
        exception = exception.__cause__ or (None if exception.__suppress_context__ else exception.__context__)
