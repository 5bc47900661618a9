"""The lock by which one job at a time holds a run's folder.

It is a lease, and needs no flock, which Lustre and NFS may lack or keep to one node. Each job that takes the folder
creates the next numbered file in `lock/`, which only one can do, and keeps touching it. The highest number counts. No
file is ever deleted, so that no number is given out twice.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node import heartbeat
from nemo_overlap.plan.findings import JobError, error

HEARTBEAT_S = 2.0
LEASE_S = 60.0  # a holder that is silent for so long is dead
_CLOCKS_DIFFER_BY_S = 600  # at most, between a node and the file server
_FOLDER = "lock"
_FORMAT = 1


class Holder(NamedTuple):
    host: str = "an unknown host"  # the defaults are for a file that is still being written
    pid: int = 0
    slurm_job_id: str | None = None
    restart_count: int = 0  # how often Slurm had requeued that job
    since: float = 0.0  # in seconds since the epoch
    pid_space: str | None = None  # processes with the same one can see each other

    def __str__(self) -> str:
        process = f"process {self.pid} on {self.host}"
        return f"Slurm job {self.slurm_job_id} ({process})" if self.slurm_job_id else process


class _Claim(NamedTuple):
    number: int
    holder: Holder
    touched: float
    released: bool


class Lock:
    """A folder that this process holds, until `release` or its own end."""

    def __init__(self, run_dir: Path, number: int) -> None:
        self._run_dir, self._number, self._pid = run_dir, number, os.getpid()
        self._file = run_dir / _FOLDER / str(number)
        # A thread would not do: building a data index keeps Python's interpreter lock for many minutes.
        self._heartbeat = subprocess.Popen(
            [sys.executable, "-I", "-S", heartbeat.__file__, str(self._file), str(self._pid), str(HEARTBEAT_S)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def require_held(self) -> None:
        """Raises JobError if another job has taken the folder, which it may while this one is suspended or cut off."""
        with contextlib.suppress(OSError):
            if (claim := _newest_claim(self._run_dir)) and claim.number > self._number:
                message = (
                    f"This job gave no sign of life for {LEASE_S:.0f} s, and {claim.holder} has taken over "
                    f"{self._run_dir}. This one stops without saving, and need not be submitted again."
                )
                raise JobError(error("folder-taken", message))

    def release(self) -> None:
        if os.getpid() != self._pid:  # a forked rank has only a copy
            return
        self._heartbeat.kill()
        self._heartbeat.wait()
        heartbeat.mark_released(self._file)


def holder(run_dir: str | Path) -> Holder | None:
    """Tells who holds the folder, at once and without writing. A job whose node died still shows for `LEASE_S`."""
    try:
        claim = _newest_claim(Path(run_dir))
    except OSError:
        return None
    return claim.holder if claim and not _has_ended(claim) and time.time() - claim.touched < LEASE_S else None


def acquire(run_dir: str | Path) -> Lock:
    """Takes the folder, or raises JobError. It waits for up to `LEASE_S`, where only silence shows a holder's death."""
    run_dir = Path(run_dir).absolute()
    try:
        while True:
            claim = _newest_claim(run_dir)
            if claim and _shows_life(run_dir, claim, LEASE_S):
                raise _in_use(run_dir, claim.holder)
            number = claim.number + 1 if claim else 1
            if _create_claim(run_dir / _FOLDER / str(number)):
                return Lock(run_dir, number)
    except OSError as problem:
        message = f"Cannot lock {run_dir}: {problem}. Set dir to a folder that this job can write."
        raise JobError(error("dir-read-only", message)) from None


def require_free(run_dir: str | Path) -> None:
    """Raises JobError if a job is seen to be alive in the folder. Where that is in doubt, `acquire` will find out."""
    with contextlib.suppress(OSError):
        if (claim := _newest_claim(Path(run_dir))) and _shows_life(Path(run_dir), claim, 2 * HEARTBEAT_S):
            raise _in_use(Path(run_dir), claim.holder)


def _in_use(run_dir: Path, other: Holder) -> JobError:
    message = (
        f"{run_dir} is held by {other}, and two jobs in one folder would ruin its checkpoints. "
        "Wait for that job or end it; or give this one another name or dir."
    )
    return JobError(error("folder-in-use", message))


def _shows_life(run_dir: Path, claim: _Claim, patience_s: float) -> bool:
    """Waits for the holder's next heartbeat. A change in the file's time needs no two clocks to agree."""
    me = _this_process()
    if time.time() - claim.touched > LEASE_S + _CLOCKS_DIFFER_BY_S or _succeeds(me, claim.holder):
        return False
    deadline = time.monotonic() + patience_s
    while (now := _newest_claim(run_dir)) and now.number == claim.number and not _has_ended(now):
        if now.touched != claim.touched:
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(HEARTBEAT_S / 4)
    return False


def _succeeds(me: Holder, earlier: Holder) -> bool:
    """Tells whether this is a later attempt of the same Slurm job, or a later run in the same process."""
    same_job = me.slurm_job_id and me.slurm_job_id == earlier.slurm_job_id
    same_process = me.pid_space and (me.pid_space, me.pid) == (earlier.pid_space, earlier.pid)
    return bool(same_process or (same_job and me.restart_count > earlier.restart_count))


def _has_ended(claim: _Claim) -> bool:
    if claim.holder.pid_space and claim.holder.pid_space == _pid_space():
        try:
            os.kill(claim.holder.pid, 0)  # sends nothing
        except ProcessLookupError:
            return True
        except (PermissionError, OverflowError):
            pass
    return claim.released


def _newest_claim(run_dir: Path) -> _Claim | None:
    # NFS asks its server when a folder or a file is opened. A plain `stat` may be answered from a cache.
    try:
        names = {path.name for path in (run_dir / _FOLDER).iterdir()}
    except FileNotFoundError:
        return None
    if not (numbers := [int(name) for name in names if name.isdecimal() and name == str(int(name))]):
        return None
    number = max(numbers)
    with (run_dir / _FOLDER / str(number)).open("rb") as file:
        touched, content = os.fstat(file.fileno()).st_mtime, file.read()
    return _Claim(number, _read_holder(content), touched, f"{number}{heartbeat.RELEASED}" in names)


def _read_holder(content: bytes) -> Holder:
    try:
        stored = json.loads(content)
        job = stored["slurm_job_id"]
        return Holder(
            _printable(stored["host"]),
            int(stored["pid"]),
            _printable(job) if job else None,
            int(stored["restart_count"]),
            float(stored["since"]),
            stored["pid_space"],
        )
    except (ValueError, KeyError, TypeError):
        return Holder()


def _printable(name: object) -> str:
    return "".join(filter(str.isprintable, str(name)))


def _create_claim(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump({"format": _FORMAT, **_this_process()._asdict()}, file)
    except FileExistsError:
        return False
    return True


def _this_process() -> Holder:
    job, restarts = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    return Holder(socket.gethostname(), os.getpid(), job, restarts, time.time(), _pid_space())


def _pid_space() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
