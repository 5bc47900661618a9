"""Sets how one of our recipes saves and resumes."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
import nemo_run as run
from nemo import lightning as nl
from nemo.collections.llm.recipes.log.default import default_log

from nemo_overlap.graph.pieces import note_of
from nemo_overlap.mcore.access import get, is_a
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.keys import RETENTION
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.training.folder_lock import LockingLogger
from nemo_overlap.training.resuming import ResumeByStep
from nemo_overlap.training.saving import SaveByStep


def set_checkpoints(graph: Any, job: Job, options: RunOptions) -> None:
    if job.saves:
        _save(graph, job, options)
        _resume(graph, options)
    else:  # a benchmark must neither resume from a real run's checkpoint, nor leave one for it
        graph.log.ckpt = None
        graph.trainer.enable_checkpointing = False
        graph.resume.resume_if_exists = False
    if options.restore_from:
        graph.resume.restore_config = run.Config(nl.RestoreConfig, path=options.restore_from)


def _save(graph: Any, job: Job, options: RunOptions) -> None:
    fdl.update_callable(graph.log, LockingLogger)
    graph.log.startup_timeout_s = job.startup_timeout_s
    stock = graph.log.ckpt
    graph.log.ckpt = run.Config(
        SaveByStep,
        keep_last=options.keep_last,
        keep_every=options.keep_every,
        every_n_train_steps=options.save_every,
        train_time_interval=None if options.save_every else stock.train_time_interval,
        save_optim_on_train_end=True,  # so that a finished run can be extended
        filename=stock.filename,  # only for an override of `save_top_k`
    )
    if job.synthetic_data or job.rehearsal:
        graph.log.ckpt.monitor = None


def _resume(graph: Any, options: RunOptions) -> None:
    fdl.update_callable(graph.resume, ResumeByStep)
    if options.resume_step:
        keys = json.dumps(note_of(graph).keys.by_name, sort_keys=True, default=str)
        # What a resumed run takes from its record never changes an argument named `recipe`.
        fdl.assign(graph.resume, resume_step=options.resume_step, recipe=hashlib.sha256(keys.encode()).hexdigest()[:12])


def checkpoint_findings(graph: Any) -> Iterator[Finding]:
    """Reports what one of our recipes has lost to an override of `log`, `log.ckpt` or `resume`."""
    note, log, resume = note_of(graph), get(graph, "log"), get(graph, "resume")
    if not (note.name or note.keys.only([*RETENTION, RunOptions.resume_step])):
        return
    saver = get(log, "ckpt")
    keeps = is_a(saver, SaveByStep) and get(saver, "save_last", True)
    resumes = is_a(resume, ResumeByStep) and get(resume, "resume_if_exists") and not get(resume, "resume_from_path")
    needs = {RunOptions.keep_last.name: keeps, RunOptions.keep_every.name: keeps}
    needs[RunOptions.resume_step.name] = keeps and resumes
    for key, value in note.keys.by_name.items():
        if not needs.get(key, True):
            message = (
                f"{key}={value} would have no effect, because an override has changed how the run saves or resumes."
            )
            yield error("setting-has-no-target", f"{message} Undo that override of log or resume, or drop {key}.")
    if saver and not (is_a(log, LockingLogger) and is_a(saver, SaveByStep)):
        message = (
            "An override has replaced log or log.ckpt, and with it the lock on the run's folder or the rule for which "
            "checkpoints are kept. Set the fields of the recipe's own instead, as in log.log_dir=/runs."
        )
        yield warning("stock-checkpoints", message)
    if (
        is_a(saver, SaveByStep)
        and get(saver, "filename") != default_log().ckpt.filename
        and not get(saver, "save_top_k")
    ):
        message = "log.ckpt.filename names only the checkpoints of save_top_k, which is 0. The others are named step=N."
        yield warning("filename-ignored", f"{message} Drop that override.")
