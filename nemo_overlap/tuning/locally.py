"""Tunes on this machine, with the caller as the tuner."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nemo_run as run

from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.probe import probe
from nemo_overlap.node.torchrun import torchrun_options
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.plugins.executors import launches_ranks
from nemo_overlap.preflighting.submit import script_of, serialised
from nemo_overlap.tuning.conductor import Conductor
from nemo_overlap.tuning.launchers import LocalProcesses
from nemo_overlap.tuning.order import Order
from nemo_overlap.tuning.out_file import OutFile


def executor_for(job: Job, dryrun: bool) -> Any:
    """Makes the executor of a tuning that names none: a rank for each GPU. A rehearsal forks its own."""
    if job.rehearsal:
        return run.LocalExecutor(env_vars={"PYTHONWARNINGS": "ignore"})
    try:
        return run.LocalExecutor(ntasks_per_node=probe().count, launcher="torchrun")
    except JobError as problem:
        if dryrun:  # of a job as large as its keys say
            size = dict(nodes=job.num_nodes, ntasks_per_node=job.gpus_per_node)
            return run.SlurmExecutor(account="none", exclusive=True, mem="0", time="0", **size)
        message = (
            f"This machine has no GPU to tune on. {problem.findings[0].message} Name an executor from workspace.py"
        )
        raise JobError(error("not-tunable", f"{message}, or add rehearse=True to try it on CPU ranks.")) from None


def conduct(recipe: Any, executor: Any, plugin: Any, order: Order, out: OutFile, say: Callable[[str], None]) -> Tuning:
    plugin.setup(recipe, executor)
    [trial] = Submission.decode(executor.env_vars[JOB_VARIABLE]).tasks
    folder = out.path.with_name(f"{out.path.name}.trials") / order.asked
    saved = folder / "recipe/configs/trial"  # NeMo-Run looks for the user's script two folders above this one
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(serialised(recipe))
    if script := script_of(recipe):
        shutil.copy(script, folder / "__main__.py")

    torchrun = torchrun_options(executor.nproc_per_node()) if launches_ranks(executor) else []
    runner = ["-m", "nemo_run.core.runners.fdl_runner", str(saved)]
    command = [sys.executable, *torchrun, *runner]
    env = {name: value.replace("$$", "$") for name, value in executor.env_vars.items()}  # as NeMo-Run's launcher does
    # A trial runs in its own folder, and must still find the modules that this process finds.
    entries = [*env["PYTHONPATH"].split(os.pathsep), sys.path[0]]
    env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in entries)
    say(f"The trials' logs are in {folder}")
    return Conductor(order, trial, LocalProcesses(command, env), folder, out.add, say).conduct()
