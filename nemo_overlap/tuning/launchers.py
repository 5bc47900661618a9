"""Start and stop one trial at a time."""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from nemo_overlap.node.handoff import JOB_VARIABLE

LOG_FILE = "log.txt"  # in the trial's folder
_TO_ANSWER_S = 180  # twice what it allows a trial to stop in
ORDER_MARK = "nemo-overlap-order:"


class Launcher(Protocol):
    def start(self, folder: Path, job: str) -> None:
        """Starts the saved recipe through the boot stage, which gets `job` as its submission."""

    def exit_status(self) -> int | None:
        """Returns None while the trial runs."""

    def stop(self) -> None:
        """Ends what is left of the trial, within a bounded time."""


class BatchScript:
    """Has the batch script start each trial as a step of its job, so that Slurm itself ends all of a trial's tasks.

    A container has no srun. So each order goes out on standard output, and its answer comes on standard input.
    """

    def start(self, folder: Path, job: str) -> None:
        self._ask(f"start {folder.name}/{LOG_FILE} {job}")

    def exit_status(self) -> int | None:
        answer = self._ask("poll")
        return int(answer) if answer.isdecimal() else None

    def stop(self) -> None:
        self._ask("stop")

    def _ask(self, order: str) -> str:
        print(ORDER_MARK, order, flush=True)
        if not (select.select([sys.stdin], [], [], _TO_ANSWER_S)[0] and (answer := sys.stdin.readline())):
            sys.exit("nemo-overlap: the batch script does not answer, so the tuning ends.")
        return answer.strip()


class LocalProcesses:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._command, self._env = command, env
        self._started: set[psutil.Process] = set()

    def start(self, folder: Path, job: str) -> None:
        with (folder / LOG_FILE).open("w") as log:
            self._process = subprocess.Popen(
                self._command,
                env={**os.environ, **self._env, JOB_VARIABLE: job},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._first = psutil.Process(self._process.pid)
        self._started = {self._first}

    def exit_status(self) -> int | None:
        with contextlib.suppress(psutil.NoSuchProcess):  # noted now, since nothing leads to them once their parent dies
            self._started.update(self._first.children(recursive=True))
        return self._process.poll()

    def stop(self) -> None:
        self.exit_status()
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        psutil.wait_procs([each for each in self._started if _is_alive(each)], timeout=10)  # and free their GPUs


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
