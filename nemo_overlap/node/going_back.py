"""Chooses the checkpoint that a job resumes from, and sets aside the later ones when it goes back."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node.checkpoints import Checkpoint, checkpoints_in, one_for_each_step
from nemo_overlap.node.retention import is_our_link, keep_for_good
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.run_files import write_atomically

SET_ASIDE = "set_aside"
REQUEST_FILE = "resume_step.json"
_FORMAT = 1


class GoBack(NamedTuple):
    """A job's `resume_step`. A requeue, a restart or the same command again makes the same request."""

    step: int
    task: str | None  # the `keys_digest` of the task that the node was booted for, if any
    keys: str | None = None  # the digest of the factory's keys, which the boot stage does not know

    def was_granted(self, folder: Path) -> bool:
        path = folder / REQUEST_FILE
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            last = GoBack(stored["step"], stored["task"], stored["keys"])
        except FileNotFoundError:
            return False
        except (OSError, ValueError, KeyError, TypeError) as problem:
            message = (
                f"{path} is damaged ({problem!r}), so nothing tells whether the run has already gone back. Drop "
                f"resume_step to go on from the newest checkpoint, or delete the file to go back to step {self.step}."
            )
            raise JobError(error("bad-record", message)) from None
        return self == last._replace(keys=last.keys if self.keys else None)

    def note_granted(self, folder: Path) -> None:
        write_atomically(folder / REQUEST_FILE, json.dumps({"format": _FORMAT, **self._asdict()}))


def to_resume_from(folder: Path, request: GoBack | None = None) -> Checkpoint | None:
    """Returns the newest whole checkpoint in `folder`, or the one that a new request goes back to."""
    checkpoints = one_for_each_step(checkpoints_in(folder))
    if request is None or (checkpoints and request.was_granted(folder)):
        return checkpoints[-1] if checkpoints else None
    for checkpoint in checkpoints:
        if checkpoint.step == request.step:
            return checkpoint
    raise _no_such_step(folder, request.step, checkpoints)


def set_aside_after(folder: Path, step: int) -> Path | None:
    """Moves the checkpoints that are later than `step` to a new folder, for good. Returns that, if there were any."""
    later = [each.path for each in checkpoints_in(folder) if each.step > step and not is_our_link(each.path)]
    if not later:
        return None
    names = (f"{number}_after_step_{step}" for number in itertools.count(len(list(folder.glob(f"{SET_ASIDE}/*"))) + 1))
    aside = next(path for name in names if not (path := folder / SET_ASIDE / name).exists())
    aside.mkdir(parents=True)
    for path in later:  # oldest first, so that a death in between leaves the run at its newest checkpoint
        keep_for_good(path)
        path.rename(aside / path.name)
    return aside


def _no_such_step(folder: Path, step: int, checkpoints: list[Checkpoint]) -> JobError:
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    there = (
        f"It has those of steps {steps}. Choose one, or drop" if steps else "It has none. Check dir and name, or drop"
    )
    message = f"resume_step={step}, but {folder} has no whole checkpoint of that step. {there} resume_step."
    aside = [each for branch in sorted(folder.glob(f"{SET_ASIDE}/*")) for each in checkpoints_in(branch)]
    if paths := [str(checkpoint.path) for checkpoint in aside if checkpoint.step == step]:
        message += f" To return to {' or '.join(paths)}, which was set aside, move it back into {folder}."
    return JobError(error("no-such-checkpoint", message))
