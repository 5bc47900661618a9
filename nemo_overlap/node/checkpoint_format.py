"""Tells how a checkpoint holds its optimizer state, without torch."""

import pickletools
import zipfile
from pathlib import Path

# The entry of a checkpoint that says where each parameter's state lies. Another format must take another name.
STATE_INDEX = "optimizer_state_index_1"
_MEGATRONS_FORMAT = "fully_reshardable"  # the user's choice, with ckpt_optim_fully_reshardable


def is_reshardable(checkpoint: Path) -> bool:
    """Tells whether it loads into any layout. Takes the checkpoint's folder, or its `weights`."""
    weights = checkpoint / "weights" if (checkpoint / "weights").is_dir() else checkpoint
    try:
        return not _strings_in(weights / "common.pt").isdisjoint({STATE_INDEX, _MEGATRONS_FORMAT})
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return False  # the loader will say what is wrong with it


def _strings_in(saved_by_torch: Path) -> set[str]:
    """Lists the strings in the file's pickle, without running it."""
    with zipfile.ZipFile(saved_by_torch) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    return {value for each in pickles for _, value, _ in pickletools.genops(each) if isinstance(value, str)}
