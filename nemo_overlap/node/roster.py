"""The booted nodes of a Slurm job, in a shared folder. It stops mixed plans early, and names nodes that are late.

Each task makes a few calls to the file system, and only one reads the whole roster, so the traffic grows linearly.
An entry is a symbolic link, which appears whole or not at all. Where the folder cannot be used, or its content lags,
nothing is lost but time: the ranks compare plans again later.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from nemo_overlap.node.agreement import Vote, require_agreement
from nemo_overlap.node.attempts import LateNodes
from nemo_overlap.node.hosts import expected_nodes, name_some
from nemo_overlap.plan.findings import JobError, error, warning

_WAIT_FOR_THE_REST_S = 5
_FIRST_ROLL_CALL_S = 45  # torchrun gives up after 60 s where the first node is the missing one
_POLL_S = 0.5


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def join(self, vote: Vote) -> bool:
        """Enters this node, and raises if its plan is not that of the first. Returns whether this task is the first."""
        try:
            (self._folder / "nodes").mkdir(parents=True, exist_ok=True)
            self._claim(f"nodes/{vote.node}", vote)
            if self._claim("first", vote):
                return True
            first = self._read("first")
            if first is None or first.fingerprint == vote.fingerprint:
                return False
            reports = self._claim("reporter", vote)
        except OSError:
            return False
        if reports:
            require_agreement([first, vote, *self._wait_for_votes()])
        time.sleep(3 * _WAIT_FOR_THE_REST_S)  # the first task to exit ends the job, and with it the full report
        raise JobError(error("plans-differ", f"Its plan, for {vote.gpu}, is not that of {first.node}."))

    def call_the_roll(self, timeout_s: int, say: Callable[[str], None], run_dir: str | None = None) -> None:
        """Names the nodes that are late, from a process of its own, until all are there or the job has ended.

        It ends nothing, because a node that could not write its entry may well be training. With a
        `run_dir`, `nemo-overlap status` names them too.
        """
        missing, task = expected_nodes(), os.getpid()
        if len(missing) < 2 or os.fork():
            return
        try:
            started, first_call_s = time.time(), min(_FIRST_ROLL_CALL_S, timeout_s / 2)
            next_call_s = first_call_s
            while os.getppid() == task and next_call_s < timeout_s and self._drop_arrivals(missing):
                if time.time() - started >= next_call_s:
                    missing = [node for node in missing if not self._read(f"nodes/{node}")]
                    message = f"After {next_call_s:.0f} s, the job has not started on {name_some(missing)}."
                    if missing:
                        say(str(warning("node-missing", f"{message} If it never does, set the executor's exclude.")))
                    if missing and run_dir:
                        LateNodes(missing, [], started, started + timeout_s).write(run_dir)
                    next_call_s *= 2
                time.sleep(_POLL_S)
            if run_dir and next_call_s > first_call_s and not self._drop_arrivals(missing):
                LateNodes.remove(run_dir)
        finally:
            os._exit(0)

    def _wait_for_votes(self) -> list[Vote]:
        """The job is lost already; a short wait lets the message name every node."""
        deadline, missing = time.monotonic() + _WAIT_FOR_THE_REST_S, expected_nodes()
        while self._drop_arrivals(missing) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return [vote for node in expected_nodes() if (vote := self._read(f"nodes/{node}"))]

    def _drop_arrivals(self, missing: list[str]) -> bool:
        """Shortens the list up to a node that is still missing, and returns whether there is one."""
        while missing and self._read(f"nodes/{missing[-1]}"):
            missing.pop()
        return bool(missing)

    def _claim(self, name: str, vote: Vote) -> bool:
        try:
            (self._folder / name).symlink_to(" ".join(vote))
        except FileExistsError:
            return False
        return True

    def _read(self, name: str) -> Vote | None:
        with contextlib.suppress(OSError, ValueError):
            gpu, fingerprint, node = str((self._folder / name).readlink()).rsplit(" ", 2)
            return Vote(gpu, fingerprint, node)
        return None
