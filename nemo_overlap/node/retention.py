"""Decides which of a run's checkpoints are deleted.

Only one that was marked as temporary when it was saved can go. So milestones outlast a change of `keep_every`, and
whatever an earlier release wrote or a user copied in stays.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from nemo_overlap.node.checkpoints import LAST, UNFINISHED, checkpoints_in, marker, one_for_each_step

TEMPORARY = "-temporary"


@dataclass(frozen=True)
class Retention:
    keep_last: int
    keep_every: int | None = None

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def mark(self, checkpoint: Path, step: int) -> None:
        if self.is_milestone(step):
            keep_for_good(checkpoint)
        else:
            marker(checkpoint, TEMPORARY).write_text(f"Delete this file to keep {checkpoint.name} for good.\n")

    def expire(self, folder: Path) -> list[Path]:
        """Withdraws the checkpoints that enough newer whole ones have replaced, and returns them for `delete`."""
        checkpoints = checkpoints_in(folder)
        newest = {step for step, _ in one_for_each_step(checkpoints)[-self.keep_last :]}
        expired = []
        for step, path in checkpoints:
            if step in newest or path.is_symlink() or not marker(path, TEMPORARY).exists():
                continue
            if not self.is_milestone(step):
                marker(path, UNFINISHED).touch()  # if the job dies first, NeMo deletes it at the next start
                expired.append(path)
            marker(path, TEMPORARY).unlink()
        return expired


def keep_for_good(checkpoint: Path) -> None:
    marker(checkpoint, TEMPORARY).unlink(missing_ok=True)


def delete(expired: Path) -> None:
    shutil.rmtree(expired)
    marker(expired, UNFINISHED).unlink()


def drop_stray_markers(folder: Path) -> None:
    for path in folder.glob(f"*{TEMPORARY}"):
        if path.is_file() and not path.with_name(path.name.removesuffix(TEMPORARY)).exists():
            path.unlink()


def link_newest(folder: Path) -> None:
    """Gives the newest checkpoint a second name that ends in `-last`, by which NeMo and users' scripts find it."""
    real = [path for _, path in checkpoints_in(folder) if not path.is_symlink()]
    wanted = marker(real[-1], LAST) if real and not real[-1].name.endswith(LAST) else None
    if wanted and not wanted.exists():
        wanted.symlink_to(real[-1].name)
    for link in folder.glob(f"*{LAST}"):
        if link != wanted and is_our_link(link):
            link.unlink()


def is_our_link(path: Path) -> bool:
    return path.is_symlink() and f"{path.readlink()}{LAST}" == path.name
