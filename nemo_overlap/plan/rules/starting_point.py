"""Checks the name of the checkpoint that a run starts from."""

from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, error


def starting_point_errors(path: str | None) -> Iterator[Finding]:
    """NeMo asserts on the compute node that an address begins with nemo://."""
    if path and "://" in path and not path.startswith("nemo://"):
        way_out = "Copy the checkpoint to a folder that the nodes can read, and give that."
        if path.startswith("hf://"):
            way_out = (
                f"Convert it first, with `nemo-overlap import {path.removeprefix('hf://')} FOLDER`, and give that."
            )
        yield error("bad-starting-point", f"restore_from={path!r} must be a folder, or begin with nemo://. {way_out}")
