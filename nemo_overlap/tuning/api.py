"""`tune`: measures ways to run a recipe, and writes the fastest to a file for the key `tuned`."""

import copy
import hashlib
import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import nemo_run as run

from nemo_overlap import __version__
from nemo_overlap.graph.read import read_recipe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import Finding, JobError, error, note, print_findings, raise_errors, warning
from nemo_overlap.plan.parsing.values import positive
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.tuned_file import Queued
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.plan.resolve import rehearsal_hardware, resolve_before_launch
from nemo_overlap.plugins.perf_env import PerfEnvPlugin, review
from nemo_overlap.tuning import locally, on_slurm
from nemo_overlap.tuning.order import Order
from nemo_overlap.tuning.out_file import OutFile
from nemo_overlap.tuning.preview import FEWEST_TRIALS, Preview, preview_of
from nemo_overlap.tuning.space import Space
from nemo_overlap.tuning.trial_recipe import require_tunable, trial_recipe

_LONGEST_MINUTES = 7 * 24 * 60


def tune(
    recipe: Any, executor: Any = None, *, minutes: float, out: str | Path, dryrun: bool = False, plugin: Any = None
) -> Tuning | Preview:
    """Runs short trials of a recipe in one allocation, and waits for them. It changes none of its arguments.

    Called again after an interruption, it follows the job if that still runs, and else goes on where it stopped.

    Args:
        recipe: one of ours, or any that has been through `with_overlap`, with the keys of the real run.
        executor: a `run.SlurmExecutor` or a `run.LocalExecutor`. By default, this machine.
        minutes: the budget. The tuning ends sooner if nothing is left to try.
        out: the file for the key `tuned`. Its results for other jobs stay.
        dryrun: only list the trials and their cost.
        plugin: the `PerfEnvPlugin` of the real run, if that has arguments.

    Returns:
        The result, with `state`, `verdict`, `chosen`, `step_s` and `gain` as in the file. A dry run returns `trials`
        and `to_dict()`, which gives the JSON of `nemo-overlap tune --dryrun`.

    Raises:
        JobError: the call is wrong, the job cannot run, or its Slurm job ended before the tuning began.
    """
    require_tunable(recipe)
    minutes, file, plugin = _budget(minutes), OutFile(out), plugin or PerfEnvPlugin()
    executor = _own_copy(executor) if executor else locally.executor_for(read_recipe(recipe, Pins()).job, dryrun)
    task, findings = _real_task(recipe, executor, plugin)
    preview = _preview(task, minutes, findings)
    assert task.job
    trial, asked = trial_recipe(recipe, task.job), _digest(task, executor)
    earlier = file.unfinished(asked)
    queued = next((each for each in file.read().queued if each.asked == asked), None)
    if not (queued or earlier.tunings):
        preview = replace(preview, findings=(*preview.findings, *_budget_findings(preview)))
    order = Order(task, asked, 60 * minutes, earlier)
    if is_slurm := isinstance(executor, run.SlurmExecutor):
        on_slurm.prepare(copy.deepcopy(executor), order)  # for its refusals
    if dryrun:
        of_a_trial = (each for each in plugin.preview(trial, executor).findings if each not in preview.findings)
        preview = replace(preview, findings=(*preview.findings, *(each for each in of_a_trial if each.level != "note")))
    raise_errors(preview.findings)
    file.require_writable()
    if dryrun:
        return preview
    print_findings(preview.findings)
    if not is_slurm:
        return locally.conduct(trial, executor, plugin, order, file, _say)

    if queued:
        _say(f"Following Slurm job {queued.job_id}, which was submitted for this tuning before.")
        follower = on_slurm.Follower(executor.tunnel, queued, file, _say)
        had_ended, tuning = follower.has_ended(), follower.follow()
        if not had_ended or (tuning and tuning.state != "running"):  # a job that is cancelled now must stay so
            return _begun(tuning, queued)
    return _submit_and_follow(trial, executor, plugin, replace(order, earlier=file.unfinished(asked)), file)


def _submit_and_follow(trial: Any, executor: Any, plugin: Any, order: Order, file: OutFile) -> Tuning:
    on_slurm.prepare(executor, order)
    job = on_slurm.submit(trial, executor, plugin, order)
    file.note(job)
    _say(f"The tuning is Slurm job {job.job_id}, and its trials' logs will be in {job.folder}")
    _say(f"It goes on without this command, which finds it again. To end it: scancel {job.job_id}")
    return _begun(on_slurm.Follower(executor.tunnel, job, file, _say).follow(), job)


def _begun(tuning: Tuning | None, job: Queued) -> Tuning:
    if tuning:
        return tuning
    message = f"Slurm job {job.job_id} ended before the tuning began. Its logs are in {Path(job.folder).parent}."
    raise JobError(error("not-queued", message))


def _budget(minutes: Any) -> float:
    try:
        if (budget := positive(minutes)) <= _LONGEST_MINUTES:
            return budget
    except ValueError:
        pass
    message = f"minutes={minutes!r:.40} must be a number above 0 and up to {_LONGEST_MINUTES:,}, such as 180."
    raise JobError(error("bad-budget", message))


def _own_copy(executor: Any) -> Any:
    is_one_node = isinstance(executor, run.LocalExecutor) and executor.nnodes() == 1
    if not (is_one_node or isinstance(executor, run.SlurmExecutor)):
        message = f"A tuning starts its trials itself, which it cannot do with this {type(executor).__name__}."
        raise JobError(error("not-tunable", f"{message} Use a SlurmExecutor, or a LocalExecutor of one node."))
    return executor.clone()


def _real_task(recipe: Any, executor: Any, plugin: Any) -> tuple[Task, list[Finding]]:
    """Describes the job as it would be submitted, but without an earlier result."""
    reading = review(plugin, recipe, executor)
    request = replace(reading.request, pins=reading.request.pins.without([RunOptions.tuned]))
    findings = []
    if RunOptions.tuned in reading.request.pins:
        findings.append(note("tuned-not-used", "A tuning starts from the job's plan without the key tuned."))
    return Task(reading.job, request), findings


def _preview(task: Task, minutes: float, findings: list[Finding]) -> Preview:
    job, request = task.job, task.request
    assert job
    plan = resolve_before_launch(job, request, os.environ)
    raise_errors(plan.findings)
    hardware = rehearsal_hardware(job) if job.rehearsal else Hardware(GPUS[plan.gpu], inherited_env=os.environ)
    findings += [each for each in plan.findings if each.code == "gpu-auto"]
    return preview_of(Space(job, hardware, request), minutes, tuple(findings))


def _budget_findings(preview: Preview) -> list[Finding]:
    budget, fewest, whole = preview.budget_minutes, math.ceil(preview.fewest_minutes), math.ceil(preview.minutes)
    if len(preview.trials) == 1:
        return [warning("bad-budget", "The job's keys leave nothing to tune, so only its default is measured.")]
    if budget < fewest / 2:  # the allowance for a trial's start is generous
        message = (
            f"Showing any gain takes {FEWEST_TRIALS} trials, which are estimated at {fewest} minutes, not {budget:g}."
        )
        return [error("bad-budget", f"{message} With {whole} minutes, each candidate gets a trial.")]
    if budget < whole:
        message = (
            f"A trial of each candidate is estimated at {whole} minutes in all, so {budget:g} may not reach the last."
        )
        return [warning("bad-budget", f"{message} The same command goes on where the budget ends.")]
    return []


def _digest(task: Task, executor: Any) -> str:
    """Tells requests apart. With gpu=auto, only the executor tells which GPUs a request is for."""
    where = [getattr(executor, name, None) for name in ("partition", "constraint", "gres", "container_image")]
    return hashlib.sha256(json.dumps([__version__, task.digest, where]).encode()).hexdigest()[:12]


def _say(line: str) -> None:
    print(f"nemo-overlap: {line}", file=sys.stderr, flush=True)
