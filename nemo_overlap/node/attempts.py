"""What each start of a run, an attempt, leaves in the run's folder for `nemo-overlap status`. See docs/status.md.

Each attempt carries the totals of those before it, so a reader opens only the last.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node.stored_json import load, store
from nemo_overlap.run_files import DUMPS_FOLDER, STATUS_FOLDER

# Whatever starts a job sets these: our lines in the batch script, or the start-up hook of a local job.
LAUNCH_VARIABLE = "NEMO_OVERLAP_LAUNCH"  # tells this start of the job from every other
LOG_VARIABLE = "NEMO_OVERLAP_LOG"  # the ranks' log, as the login node sees it
BATCH_LOG_VARIABLE = "NEMO_OVERLAP_BATCH_LOG"  # the batch script's own, to which srun writes

HEARTBEAT_S = 15
_FAILURES = "failures"


def launch_id() -> str:
    return os.environ.get(LAUNCH_VARIABLE, "")


def logs_of_this_job() -> list[str]:
    """Returns the ranks' log first. A job that we did not start may still have its output in a file."""
    if named := [path for name in (LOG_VARIABLE, BATCH_LOG_VARIABLE) if (path := os.environ.get(name))]:
        return named
    output = os.path.realpath("/proc/self/fd/2")
    return [output] if os.path.isfile(output) else []  # noqa: PTH113 (pathlib's raises where access is denied)


def process_space() -> str:
    """Names the processes that this one can see. An id means the same process only within them."""
    return f"{os.uname().nodename} {Path(os.path.realpath('/proc/self/ns/pid')).name}"


@dataclass
class Progress:
    """Rank 0 rewrites it as it trains. Times are seconds since the epoch."""

    started: float
    updated: float
    launch: str = ""
    slurm_job: str | None = None
    logs: list[str] = field(default_factory=list)
    process_space: str = ""
    pid: int = 0
    saves: bool = False
    version: str = ""  # the subfolder that NeMo gives a job that does not resume
    ending: str | None = None  # "finished" or "stopped", if training ended in good order
    last_step_at: float | None = None  # None until this attempt has trained a step

    step: int = 0
    max_steps: int | None = None
    loss: float | None = None
    nan_since: int | None = None  # the step from which the loss has not been finite
    step_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    planned_step_s: float | None = None
    planned_tokens_per_s_per_gpu: float | None = None

    restarts: int = 0
    last_failure: str | None = None  # of an earlier attempt, which a requeue would otherwise hide
    earlier_running_s: float = 0.0
    training_s: float = 0.0  # in the `timed_steps` that still count, of all attempts
    timed_steps: int = 0

    def resume_at(self, step: int) -> None:
        """Takes back the steps that came after the checkpoint. They must be trained again."""
        kept = max(0, self.timed_steps - max(0, self.step - step))
        self.training_s *= kept / max(1, self.timed_steps)
        if step != self.step:
            self.loss = self.nan_since = None
        self.step, self.timed_steps = step, kept


@dataclass
class Places:
    """Each rank's node, and its index in each kind of group."""

    nodes: list[str] = field(default_factory=list)
    pp: list[int] = field(default_factory=list)
    dp: list[int] = field(default_factory=list)
    cp: list[int] = field(default_factory=list)
    tp: list[int] = field(default_factory=list)
    are_slurm_tasks: bool = False  # or a launcher started them


@dataclass
class Failure:
    """What one rank caught."""

    message: str
    step: int | None = None  # the last that it had completed
    traceback: str = ""


class FailureFile(NamedTuple):
    """Its name says enough to choose among thousands without opening them."""

    time_ns: int
    rank: int
    kind: str
    path: Path


@dataclass
class Cause:
    kind: str
    summary: str
    advice: str
    ranks: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    group: str | None = None
    collective: str | None = None
    step: int | None = None  # the last that was completed
    evidence: str | None = None  # a file or folder, relative to the run's


@dataclass
class End:
    """Written once the ranks are gone, after the `Cause` if there is one: finding that may take thousands of dumps."""

    time: float
    stopped_by: str | None = None


@dataclass
class LateNodes:
    """The nodes that a job is waiting for, before it has an attempt."""

    nodes: list[str]
    ranks: list[int]
    started: float
    waits_until: float
    launch: str = field(default_factory=launch_id)
    logs: list[str] = field(default_factory=logs_of_this_job)

    @staticmethod
    def path(run_dir: str | Path) -> Path:
        return Path(run_dir, STATUS_FOLDER, "late_nodes.json")

    def write(self, run_dir: str | Path) -> None:
        with contextlib.suppress(OSError):  # the log names them too
            self.path(run_dir).parent.mkdir(parents=True, exist_ok=True)
            store(self.path(run_dir), self)

    @classmethod
    def remove(cls, run_dir: str | Path) -> None:
        with contextlib.suppress(OSError):
            cls.path(run_dir).unlink()
            cls.path(run_dir).parent.rmdir()  # if it holds nothing else


@dataclass(frozen=True)
class Attempt:
    """One attempt's folder. Writing raises OSError, and reading a damaged file raises ValueError."""

    folder: Path

    @property
    def run_dir(self) -> Path:
        return self.folder.parents[1]

    @property
    def dumps(self) -> Path:
        """Is the run's folder of dumps, until the next attempt moves that in here."""
        moved = self.folder / DUMPS_FOLDER
        is_last = not self.folder.with_name(_name(int(self.folder.name) + 1)).exists()
        return self.run_dir / DUMPS_FOLDER if is_last else moved

    @property
    def history(self) -> Path:
        return self.folder / "history.jsonl"

    def write(self, record: Progress | Places | End | Cause) -> None:
        store(self.folder / _FILES[type(record)], record)

    def progress(self) -> Progress | None:
        return load(self.folder / _FILES[Progress], Progress)

    def places(self) -> Places:
        return load(self.folder / _FILES[Places], Places) or Places()

    def end(self) -> End | None:
        return load(self.folder / _FILES[End], End)

    def cause(self) -> Cause | None:
        return load(self.folder / _FILES[Cause], Cause)

    def note_failure(self, rank: int, kind: str, failure: Failure) -> None:
        store(self.folder / _FAILURES / f"{time.time_ns()}-rank{rank}-{kind}.json", failure)

    def failures(self) -> list[FailureFile]:
        """Lists the earliest first."""
        folder = self.folder / _FAILURES
        names = (re.fullmatch(r"(\d+)-rank(\d+)-(\w+)\.json", name) for name in _names_in(folder))
        return sorted(FailureFile(int(name[1]), int(name[2]), name[3], folder / name[0]) for name in names if name)


_FILES = {Progress: "progress.json", Places: "ranks.json", End: "end.json", Cause: "cause.json"}


def attempts_in(run_dir: Path) -> Iterator[tuple[Attempt, Progress]]:
    """Yields the newest first, and leaves out one that is only just being made."""
    for number in sorted(_numbers_in(run_dir), reverse=True):
        attempt = Attempt(run_dir / STATUS_FOLDER / _name(number))
        if progress := attempt.progress():
            yield attempt, progress


def attempts_of_run(folder: Path, saves: bool) -> Iterator[tuple[Attempt, Progress]]:
    """Yields the newest first. A benchmark does not hide the run whose folder it shares, and has its own subfolder."""
    if (folder / STATUS_FOLDER).is_dir():
        return (found for found in attempts_in(folder) if found[1].saves or not saves)
    folder = folder.absolute()
    return (found for found in attempts_in(folder.parent) if found[1].version == folder.name)


def begin_attempt(run_dir: Path, started: float, saves: bool, version: str = "") -> tuple[Attempt, Progress]:
    """Makes the folder of a new attempt of this job. Raises OSError."""
    progress = replace(
        _carried_over(run_dir, started) if saves else Progress(started, started),
        updated=time.time(),
        launch=launch_id(),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        logs=logs_of_this_job(),
        process_space=process_space(),
        pid=os.getpid(),
        saves=saves,
        version=version,
    )
    LateNodes.remove(run_dir)
    number = max(_numbers_in(run_dir), default=0)
    _put_dumps_away(run_dir, run_dir / STATUS_FOLDER / _name(number))
    (run_dir / STATUS_FOLDER).mkdir(parents=True, exist_ok=True)
    while True:
        number += 1
        attempt = Attempt(run_dir / STATUS_FOLDER / _name(number))
        with contextlib.suppress(FileExistsError):  # jobs that do not save may share a folder
            attempt.folder.mkdir()
            break
    (attempt.folder / _FAILURES).mkdir()
    attempt.write(progress)
    if progress.logs:
        with contextlib.suppress(OSError):  # not every file system has links
            (attempt.folder / "log").symlink_to(progress.logs[0])
    return attempt, progress


def _carried_over(run_dir: Path, started: float) -> Progress:
    with contextlib.suppress(ValueError):  # a damaged file costs the totals, and nothing else
        for attempt, last in attempts_in(run_dir):
            if last.saves:
                ended = end.time if (end := attempt.end()) else last.updated
                return replace(
                    last,
                    started=max(started, ended),  # one process may train twice
                    ending=None,
                    last_step_at=None,
                    restarts=last.restarts + 1,
                    last_failure=_failure_of(attempt, last) or last.last_failure,
                    earlier_running_s=last.earlier_running_s + max(0.0, ended - last.started),
                )
    return Progress(started, started)


def _failure_of(attempt: Attempt, last: Progress) -> str | None:
    if cause := attempt.cause():
        return f"After step {max(last.step, cause.step or 0):,}: {cause.summary}"
    if last.ending or attempt.end():
        return None
    how = "The job ended without a summary, as it does when it loses a node or is cancelled."
    return f"After step {last.step:,}: {how} See {' and '.join([str(attempt.folder), *last.logs])}."


def _put_dumps_away(run_dir: Path, earlier: Path) -> None:
    """Moves old dumps aside. The rank that hangs next writes none, and its old one would speak for it."""
    dumps = run_dir / DUMPS_FOLDER
    if _names_in(dumps):
        with contextlib.suppress(OSError):
            earlier.mkdir(parents=True, exist_ok=True)
            dumps.rename(earlier / DUMPS_FOLDER)
            dumps.mkdir()


def _name(number: int) -> str:
    return f"{number:04}"


def _numbers_in(run_dir: Path) -> list[int]:
    return [int(name) for name in _names_in(run_dir / STATUS_FOLDER) if re.fullmatch(r"[0-9]{4,9}", name)]


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (thousands of names, without a Path for each)
    except (FileNotFoundError, NotADirectoryError):
        return []
