"""Writes the run's record, and reads it back when the trainer resumes."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from nemo.utils import AppState, logging

from nemo_overlap import __version__
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.run_record import FILE_NAME, read_kept, write_record
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.resume import MATHEMATICS, Kept
from nemo_overlap.training.fields import Parts, get, passed

_LIBRARIES = ("nemo-toolkit", "nemo-run", "megatron-core", "lightning", "torch", "transformer-engine")


def kept_by(trainer: Any) -> Kept | None:
    folder = AppState().log_dir
    return read_kept(folder) if folder and trainer.ckpt_path and trainer.state.fn == "fit" else None


def record_run(plan: Plan, parts: Parts, keys: dict[str, Any]) -> None:
    """Of the environment it holds only the plan's own variables, so no token or key gets into it."""
    if not (folder := AppState().log_dir):
        return
    # NeMo is about to move the last attempt's files into a folder of their own, and the record must stay.
    AppState().files_to_move = [path for path in AppState().files_to_move or () if Path(path).name != FILE_NAME]
    node = Node.of_this_process()
    mathematics = {key: getattr(plan.job, key, keys.get(key)) for key in MATHEMATICS}
    mathematics |= {
        "max_steps": parts.trainer.max_steps if parts.trainer.max_steps > 0 else None,
        "lr": get(parts.optimizer, "lr") or None,
        "blend": passed(parts.data).get("paths"),
    }
    content = {
        "plan": plan.to_dict(),
        "mathematics": mathematics,
        "hardware": node.probe.to_dict() if node and node.probe else None,
        "versions": {"nemo-overlap": __version__, "python": sys.version.split()[0], **_versions()},
    }
    try:
        write_record(folder, content)
    except OSError as problem:
        logging.warning(
            f"nemo-overlap: warning [record-not-written] Training goes on without a record in {folder}: {problem}. "
            "To resume, pin this run's layout, bucket_size and global_batch_size."
        )


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for library in _LIBRARIES:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            versions[library] = None
    return versions
