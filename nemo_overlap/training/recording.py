"""Writes the run's record, and reads it back when the trainer resumes."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from nemo.utils import AppState, logging

from nemo_overlap import __version__
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import read_resume_state, write_record
from nemo_overlap.plan.keys import MATHEMATICS
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resume import ResumeState
from nemo_overlap.run_files import RECORD_FILE
from nemo_overlap.training.access import explicit_arguments, get
from nemo_overlap.training.configs import NemoConfigs

_LIBRARIES = ("nemo-toolkit", "nemo-run", "megatron-core", "lightning", "torch", "transformer-engine")


def resume_state_of(trainer: Any) -> ResumeState | None:
    folder = AppState().log_dir
    return read_resume_state(folder, Path(trainer.ckpt_path)) if folder and trainer.ckpt_path and trainer.state.fn == "fit" else None


def record_run(plan: Plan, configs: NemoConfigs, keys: Pins, probe: Probe | None) -> None:
    """Writes the record. Of the environment it holds only the plan's variables, so no token or key gets into it."""
    if not (folder := AppState().log_dir):
        return
    # NeMo is about to move the last attempt's files into a folder of their own, and the record must stay.
    AppState().files_to_move = [path for path in AppState().files_to_move or () if Path(path).name != RECORD_FILE]
    max_steps = configs.trainer.max_steps
    in_force = keys | plan.pins()
    in_force = in_force.pin(Schedule.max_steps, max_steps if max_steps > 0 else None)
    in_force = in_force.pin(Schedule.lr, get(configs.optimizer, "lr") or None)
    mathematics = {setting.name: in_force.get(setting) for setting in MATHEMATICS}
    planned = plan.to_dict()
    # A plan does not show what is unset. A resumed run must know that it was.
    planned["layout"] |= {setting.name: None for setting in settings_of(Layout) if setting.of(plan.layout) is None}
    content = {
        "plan": planned,
        "mathematics": mathematics | {"blend": explicit_arguments(configs.data).get("paths")},
        "hardware": probe.to_dict() if probe else None,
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
