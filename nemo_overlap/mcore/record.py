"""The parts of a run's record that are the same under every framework."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from nemo_overlap import __version__
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import Record, history_entry, progress_at, write_record
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resume import START_ANOTHER, Progress

ORDER_KEY = "data_order"
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "gated_mlp", "experts", "tied_embeddings")
_LIBRARIES = (
    "nemo-toolkit",
    "nemo-run",
    "megatron-core",
    "lightning",
    "torch",
    "transformer-engine",
    "megatron-bridge",
)
_CONDITIONS = ("link_gbps", "spare_memory_gib", "deterministic", "saves", "restores", "synthetic_data")
_WHERE = (Job.gpu, Job.num_nodes, Job.gpus_per_node)


def record_of(plan: Plan, probe: Probe | None) -> Record:
    """Of the environment it holds only the plan's variables, so no token or key gets into it."""
    planned = plan.to_dict()
    # A plan does not show what is unset. A resumed run must know that it was.
    planned["layout"] |= {setting.name: None for setting in settings_of(Layout) if setting.of(plan.layout) is None}
    versions = {"nemo-overlap": __version__, "python": sys.version.split()[0], **_versions()}
    conditions = {name: getattr(plan.job, name) for name in _CONDITIONS}
    hardware = probe.to_dict() if probe else None
    return {"plan": planned, "conditions": conditions, "hardware": hardware, "versions": versions}


def model_of(job: Job, vocab_size: int | None) -> Record:
    sizes = asdict(job.model)
    return {name: sizes[name] for name in _SHAPE} | {"vocab_size": vocab_size}


def wandb_id(job: Job) -> str:
    """Is the same for every job of a run, so that they continue one curve."""
    return hashlib.sha256(f"{job.recipe} {job.rehearsal} {job.run_dir}".encode()).hexdigest()[:16]


def another_model(changes: dict[str, list[object]]) -> list[Finding]:
    """Takes what differs between the record's `model` and the job's."""
    sizes = [f"{name} {old}, not {new}" for name, (old, new) in changes.items() if None not in (old, new)]
    message = f"The checkpoint is of another model: it has {', '.join(sizes)}. {START_ANOTHER}"
    return [error("another-run", message)] if sizes else []


def changes_between(before: Record, now: Record) -> dict[str, list[object]]:
    """Pairs the old and the new of each value that both have."""
    return {name: [before[name], value] for name, value in now.items() if name in before and before[name] != value}


def save(record: Record, folder: str | Path, warn: Callable[[Finding], None]) -> None:
    try:
        write_record(folder, record)
    except OSError as problem:
        message = f"Training goes on without a record in {folder}: {problem}."
        warn(warning("record-not-written", f"{message} To resume, give the same keys again, and global_batch_size."))


def history_of(record: Record, earlier: Record | None, loaded: Record, step: int, job: Job) -> list[Record]:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    if earlier is None:
        return [
            history_entry(Progress().at(step, job.global_batch_size, job.seq_length), record["mathematics"], {}, now)
        ]
    history: list[Record] = earlier["history"]
    # The checkpoint knows best what the run had: the record may be of a later step.
    before = comparable(earlier) | {name: value for name, value in loaded.items() if value is not None}
    changes = changes_between(before, comparable(record))
    if not changes and step >= history[-1]["step"]:
        return history
    return [*history, history_entry(progress_at(history, step), record["mathematics"], changes, now)]


def comparable(record: Record) -> Record:
    """Flattens the values whose changes the history lists."""
    plan, bucket_size = record["plan"], OverlapSettings.bucket_size.name
    where = {setting.name: plan[setting.name] for setting in _WHERE} | {bucket_size: plan["settings"][bucket_size]}
    defaults = {each.name: each.default for each in (RunOptions.seed, RunOptions.token_dropping)}  # null in format 1
    stated = {name: value for name, value in record["mathematics"].items() if value is not None or name not in defaults}
    flat: Record = where | plan["layout"] | defaults | stated | record.get("fields", {})
    if order := record.get(ORDER_KEY):
        flat["data.seed"] = order["seed"]
    return flat


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for library in _LIBRARIES:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            versions[library] = None
    return versions
