"""What Slurm and the launchers say in a job's logs. A rank that is killed cannot say so itself."""

import contextlib
import os
import re
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nemo_overlap.node.failure_kinds import kind_of_abort

START_MARK = "nemo-overlap: starting launch "  # in the batch script's log, which a requeued job appends to
HOST_MEMORY = "Out Of Memory"  # srun's words
_TAIL_BYTES = 4 * 1024**2

_SRUN = re.compile(r"srun: error: (\S+): tasks? (\d+(?:[,-]\d+)*): ([^(\n]*\w)")
_TORCHRUN = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){2}.*host +: (\S+)\n.*rank +: (\d+) .*\n.*exitcode +: (-?\d+) "
)
_REHEARSAL = re.compile(r"Rank (\d+) of the rehearsal ended with status (-?\d+)")
_JOB_ENDED = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE (?:TO|to) ([A-Za-z ]+?))?(?:,.*)? \*\*\*")
_NODE_LOST = re.compile(r"srun: error: (?:Node failure on|Task launch for \S+ failed on node) ([\w.,\[\]-]+)")
_ABORT = re.compile(r"\[rank(\d+)\]:[^\n]{0,400}?watchdog thread terminated with exception: (.{1,500})")
_FINDING = re.compile(r"error \[([a-z-]+)\] .*")
# NeMo and Bridge log an optional import that is missing as "Import of ... failed with: Traceback ...".
_TRACEBACK = re.compile(r"(?<!failed with: )Traceback \(most recent call last\)")
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .*")


class Exit(NamedTuple):
    ranks: list[int]  # empty where srun's task is a launcher, and not a rank
    node: str | None
    how: str  # a signal's description, HOST_MEMORY, or "Exited with exit code N"

    @property
    def is_from_outside(self) -> bool:
        """A rank aborts or exits by itself, which a victim does too."""
        return not self.how.startswith(("Aborted", "Exited"))


class Abort(NamedTuple):
    """A rank that NCCL's watchdog ended."""

    rank: int
    kind: str
    message: str


@dataclass(frozen=True)
class Said:
    first_exits: tuple[Exit, ...] = ()  # the first that each launcher saw
    timed_out: bool = False  # NCCL's watchdog did, which ends a rank without an exception
    aborts: tuple[Abort, ...] = ()
    requeued_for_an_exit: bool = False  # as NeMo-Run's script does while the job has retries left
    job_ended: str | None = None  # by Slurm: "cancelled", "time limit", "preemption", "node failure", "job requeue"
    lost_nodes: tuple[str, ...] = ()
    finding: tuple[str, str] | None = None  # the code and the line of our first error
    exception: str | None = None  # the first that was printed

    @property
    def is_over(self) -> bool:
        return bool(self.job_ended or self.first_exits)


def read_logs(paths: Iterable[str], launch: str) -> str:
    """Returns the ends of those logs that can be read from here, without the other launches of the job."""
    texts = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises where access is denied)
                with open(path, "rb") as file:  # noqa: PTH123
                    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                    texts.append(_of_one_launch(f"\n{file.read(_TAIL_BYTES).decode(errors='replace')}", launch))
    return "\n".join(texts)


def _of_one_launch(text: str, launch: str) -> str:
    _, marked, ours = text.rpartition(f"\n{START_MARK}{launch}\n")
    return (f"\n{ours}" if marked else text).partition(f"\n{START_MARK}")[0]


def what_was_said(text: str, srun_ranks: int) -> Said:
    """`srun_ranks` is the number of ranks if they are srun's tasks, and otherwise 0."""
    ended, finding = _JOB_ENDED.search(text), _FINDING.search(text)
    job_ended, exited = (ended[1] or "cancelled").lower() if ended else None, _SRUN.search(text)
    exited_first = bool(ended and exited and exited.start() < ended.start() and exited[3] != "Terminated")
    return Said(
        first_exits=tuple(_first_exits(text, srun_ranks)),
        timed_out="Watchdog caught collective operation timeout" in text,
        aborts=tuple(Abort(int(rank), kind_of_abort(message), message) for rank, message in _ABORT.findall(text)),
        requeued_for_an_exit=job_ended == "job requeue" and exited_first,
        job_ended=job_ended,
        lost_nodes=tuple(dict.fromkeys(_NODE_LOST.findall(text))),
        finding=(finding[1], finding[0]) if finding else None,
        exception=_first_exception(text),
    )


def _first_exits(text: str, srun_ranks: int) -> Iterator[Exit]:
    """Yields the innermost launcher's first, since to srun a launcher is one task."""
    for rank, status in _REHEARSAL.findall(text):
        yield Exit([int(rank)], None, _described(int(status)))
    for node, rank, status in _TORCHRUN.findall(text):
        yield Exit([int(rank)], node, _described(int(status)))
    if first := _SRUN.search(text):  # srun ends the other tasks itself
        yield Exit(_expanded(first[2], srun_ranks), first[1], first[3])


def _described(status: int) -> str:
    is_signal = -status in signal.valid_signals()
    return str(signal.strsignal(-status)) if is_signal else f"Exited with exit code {status}"


def _expanded(tasks: str, srun_ranks: int) -> list[int]:
    spans = (span.split("-") for span in tasks.split(","))
    return [task for span in spans for task in range(int(span[0]), min(int(span[-1]) + 1, srun_ranks))]


def _first_exception(text: str) -> str | None:
    traceback = _TRACEBACK.search(text)
    found = _EXCEPTION.search(text, traceback.start(), traceback.start() + 100_000) if traceback else None
    return found[0][:500] if found else None
