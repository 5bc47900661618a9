"""The user's file of results. It may hold others, also of a tuning that runs at the same time."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.tuned_file import Queued, TunedFile, read_tuned_file
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.run_files import write_atomically


class OutFile:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()

    def read(self) -> TunedFile:
        """Raises JobError for a file that holds something else, which is then never overwritten."""
        is_new = not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size)
        return TunedFile() if is_new else read_tuned_file(self.path)

    def unfinished(self, asked: str) -> TunedFile:
        """Returns what this request has measured without finishing, the latest first."""
        tunings = reversed(self.read().tunings)
        return TunedFile([_to_go_on_with(each) for each in tunings if each.asked == asked and each.state != "finished"])

    def require_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as problem:
            raise self._unwritable(problem) from None

    def add(self, tuning: Tuning) -> None:
        self._change(lambda tuned: tuned.with_tuning(tuning))

    def note(self, job: Queued) -> None:
        self._change(lambda tuned: replace(tuned, queued=[*tuned.queued, job]))

    def forget(self, job: Queued) -> None:
        self._change(lambda tuned: replace(tuned, queued=[each for each in tuned.queued if each != job]))

    def _change(self, change: Callable[[TunedFile], TunedFile]) -> None:
        try:
            write_atomically(self.path, str(change(self.read())))
        except OSError as problem:
            raise self._unwritable(problem) from None

    def _unwritable(self, problem: OSError) -> JobError:
        message = f"Cannot write {str(self.path)!r}: {problem.strerror}. Name a file in a folder that you can write."
        return JobError(error("bad-file", message))


def _to_go_on_with(tuning: Tuning) -> Tuning:
    """Forgets the trials that failed together with the default, since their candidates were not to blame."""
    trials = list(tuning.trials)
    while tuning.state == "failed" and trials and trials[-1].broke:
        trials.pop()
    return replace(tuning, trials=trials)
