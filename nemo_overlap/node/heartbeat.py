"""Keeps touching a lock's file while its holder lives, and then marks it as released. It runs as a bare script."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

RELEASED = ".released"
_POLL_S = 0.2


def mark_released(claim: Path) -> None:
    with contextlib.suppress(OSError):  # the lease then runs out instead
        claim.with_suffix(RELEASED).touch()


def _beat(claim: Path, holder_pid: int, interval_s: float) -> None:
    # Slurm signals every process of a job, and the holder then needs the folder for its last save.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(ignored, signal.SIG_IGN)
    due = 0.0
    while os.getppid() == holder_pid:
        if time.monotonic() >= due:
            due = time.monotonic() + interval_s
            with contextlib.suppress(OSError):  # a file server may be away for a moment
                os.utime(claim)
        time.sleep(min(_POLL_S, interval_s))
    mark_released(claim)


if __name__ == "__main__":
    _beat(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
