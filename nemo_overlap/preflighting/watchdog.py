"""Runs ranks in forked processes, a few at a time, and ends any that takes too much memory or time."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait

import psutil

from nemo_overlap.plan.findings import warning
from nemo_overlap.preflighting.result import LIMIT, Outcome

AT_ONCE = 2
MOST_BYTES = 2 * 10**9  # of one rank, with the libraries that it shares with the others
MOST_SECONDS = 1800
_POLL_S = 0.05

Rank = Callable[[Callable[[Outcome], None]], None]
"""Runs one rank. It gets a function that reports its outcome and ends its process."""


class _Running:
    def __init__(self, number: int, rank: Rank) -> None:
        self._number, self._deadline = number, time.monotonic() + MOST_SECONDS
        self.results, sender = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=_run, args=(rank, sender))
        with sender:
            self._process.start()

    def outcome(self) -> Outcome | None:
        """Returns the rank's outcome, or None while it runs."""
        if self.results.poll():
            with contextlib.suppress(EOFError):
                reported: Outcome = self.results.recv()
                return reported
            self._process.join()
            return self._cut_short(f"its process ended with status {self._process.exitcode}")
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).memory_info().rss > MOST_BYTES:
                return self._cut_short(f"it filled {MOST_BYTES / 1e9:g} GB of this machine's memory with real values")
        return self._cut_short(f"it ran for {MOST_SECONDS} s") if time.monotonic() > self._deadline else None

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.results.close()

    def _cut_short(self, cause: str) -> Outcome:
        message = f"Rank {self._number} did not get to its end on the emulated GPU: {cause}."
        return Outcome(None, (warning(LIMIT, f"{message} That says nothing about the job."),))


def _run(rank: Rank, sender: Connection) -> None:
    def finish(outcome: Outcome) -> None:
        sender.send(outcome)
        os._exit(0)

    rank(finish)


def run_watched(ranks: Mapping[int, Rank]) -> list[Outcome]:
    """Runs the ranks, and returns their outcomes.

    It stops at the first rank that does not get to its end, since the others mostly fail in the same way.
    """
    parent = os.getppid()
    waiting = list(ranks.items())
    outcomes: list[Outcome] = []
    running: list[_Running] = []
    try:
        while (waiting or running) and all(outcome.trace for outcome in outcomes) and os.getppid() == parent:
            while waiting and len(running) < AT_ONCE:
                running.append(_Running(*waiting.pop(0)))
            wait([each.results for each in running], _POLL_S)
            for each in list(running):
                if outcome := each.outcome():
                    outcomes.append(outcome)
                    running.remove(each)
                    each.end()
                    if not outcome.trace:
                        break
    finally:
        for each in running:
            each.end()
    return outcomes
