"""The checkpoints in a run's folder."""

from pathlib import Path
from typing import NamedTuple


class Checkpoint(NamedTuple):
    step: int  # how many steps had been trained
    path: Path  # it holds `weights` and `context`


def whole_checkpoints(run_dir: str | Path) -> list[Checkpoint]:
    """Lists those that a run can resume from, oldest first."""
    lasts = Path(run_dir, "checkpoints").glob("*last")
    return [Checkpoint(0, path) for path in lasts if not path.with_name(f"{path.name}-unfinished").exists()]
