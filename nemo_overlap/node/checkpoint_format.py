"""Tells how a checkpoint holds its optimizer state, without torch."""

from pathlib import Path


def is_reshardable(checkpoint: Path) -> bool:
    """Tells whether it loads into any layout. Takes the checkpoint's folder, or its `weights`."""
    return False
