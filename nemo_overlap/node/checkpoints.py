"""The checkpoints in a run's folder, found without torch. docs/checkpoints.md describes their names."""

import contextlib
import os
import pickletools
import re
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

FOLDER = "checkpoints"
LAST = "-last"  # NeMo's ending for the checkpoint to resume from
UNFINISHED = "-unfinished"  # NeMo's marker, beside a checkpoint that is being written or deleted
_STEP_IN_NAME = re.compile(r"(?<![a-z_])step=([0-9]+)")
_OWN_NAME = re.compile(r"step=[0-9]+(-v[0-9]+)?")
_BRIDGES_NAME = re.compile(r"iter_([0-9]+)")
# Once the tensors are saved, Bridge 0.6 writes these in this order. We make the last one appear all at once.
BRIDGES_STATE = "train_state.pt"
BRIDGES_LATEST_STATE = "latest_train_state.pt"  # beside the checkpoints; it decides which one Bridge loads
BRIDGES_LATEST_STEP = "latest_checkpointed_iteration.txt"  # beside them too; Megatron-LM writes only this one
_BRIDGES_CONFIG = "run_config.yaml"
_CONTENTS = ("weights", "common.pt")
_PICKLE_BOOKKEEPING = ("BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME")


class Checkpoint(NamedTuple):
    step: int  # how many steps had been trained
    path: Path  # it holds `weights` and `context`


def whole_checkpoints(run_dir: str | Path) -> list[Checkpoint]:
    """Lists those that a run can resume from, oldest first, and one for each step."""
    # A Bridge config of the user's may save into a folder of any name, which is then the run's too.
    return one_for_each_step(checkpoints_in(Path(run_dir, FOLDER)) or sorted(_of_bridge(Path(run_dir))))


def one_for_each_step(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return list({checkpoint.step: checkpoint for checkpoint in checkpoints}.values())


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Lists every whole checkpoint, oldest first. Of those with one step, the best to resume from comes last."""
    named = [path for path in folder.glob("*") if _is_named_as_one(path)]
    whole = [path for path in named if path.is_dir() and not path.name.endswith("-EMA") and _is_whole(path)]
    found = [Checkpoint(step, path) for path in whole if (step := step_of(path)) is not None]
    return sorted([*found, *_of_bridge(folder)], key=_order)


def _of_bridge(folder: Path) -> list[Checkpoint]:
    named = ((_BRIDGES_NAME.fullmatch(path.name), path) for path in folder.glob("iter_*"))
    found = [Checkpoint(int(name[1]), path) for name, path in named if name]
    try:
        latest = int((folder / BRIDGES_LATEST_STEP).read_text())
    except (OSError, ValueError):
        return [each for each in found if has_bridges_config(each.path)]
    if any(each.step == latest for each in found):  # people go back by writing an earlier step there
        found = [each for each in found if each.step <= latest]
    return [each for each in found if has_bridges_config(each.path) or _is_whole_for_megatron_lm(each, latest)]


def _is_whole_for_megatron_lm(checkpoint: Checkpoint, latest: int) -> bool:
    return checkpoint.step <= latest and not os.path.lexists(checkpoint.path / BRIDGES_STATE)


def has_bridges_config(checkpoint: Path) -> bool:
    return (checkpoint / _BRIDGES_CONFIG).exists()


def _is_named_as_one(path: Path) -> bool:
    if _OWN_NAME.fullmatch(path.name):
        return True
    if path.name.endswith("last") and not (path / "config.json").exists():  # which a Hugging Face export has
        return True
    # An export such as `step=5000-hf` has the step in its name too.
    return bool(_STEP_IN_NAME.search(path.name)) and any(os.path.lexists(path / each) for each in _CONTENTS)


def marker(checkpoint: Path, ending: str) -> Path:
    return checkpoint.with_name(checkpoint.name + ending)


def folder_of(resumed_from: str | Path) -> Path:
    """Returns the checkpoint's own folder, given that or its `weights`, as `trainer.ckpt_path` has."""
    path = Path(resumed_from)
    return path.parent if path.name == "weights" else path


def step_of(checkpoint: Path) -> int | None:
    """Returns how many steps a checkpoint had trained. The step in one of NeMo's own names is usually one less."""
    if named := _BRIDGES_NAME.fullmatch(checkpoint.name):
        return int(named[1])
    for state in (checkpoint / "weights/common.pt", checkpoint / "common.pt"):
        with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile, zlib.error):
            if (step := _saved_step(state)) is not None:
                return step
    if not (named := _STEP_IN_NAME.search(checkpoint.name)):
        return None
    return int(named[1]) + (0 if _OWN_NAME.fullmatch(checkpoint.name) else 1)


def _saved_step(state: Path) -> int | None:
    """Finds Lightning's `global_step` in a file of torch's. The pickle inside is only scanned, and never run."""
    with zipfile.ZipFile(state) as archive:
        for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
            with archive.open(name) as pickled:
                values = (
                    value for code, value, _ in pickletools.genops(pickled) if code.name not in _PICKLE_BOOKKEEPING
                )
                if "global_step" in values and isinstance(step := next(values, None), int):
                    return step
    return None


def _is_whole(checkpoint: Path) -> bool:
    return not any(marker(path, UNFINISHED).exists() for path in {checkpoint, checkpoint.resolve()})


def _order(checkpoint: Checkpoint) -> tuple[int, bool, bool, bool, str]:
    step, path = checkpoint
    return step, not path.is_symlink(), bool(_OWN_NAME.fullmatch(path.name)), path.name.endswith(LAST), path.name
