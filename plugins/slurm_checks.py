"""Gathers the checks of a Slurm executor, and repeats those that a later plugin can upset."""

from collections.abc import Iterator, Mapping
from typing import Any

from nemo_overlap.mcore.access import class_of, get
from nemo_overlap.node.task import Task
from nemo_overlap.plan.estimate.checkpoint import save_lead_s
from nemo_overlap.plan.findings import Finding, error, print_findings, raise_errors
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plugins import allocation, saving, secrets
from nemo_overlap.plugins.shipping import before_shipping
from nemo_overlap.plugins.slurm_options import SlurmTask


def findings_for(slurm: SlurmTask, recipe: Any, job: Job | None, request: Request) -> Iterator[Finding]:
    """Checks the executor for one task. For a script, `job` is None."""
    if job is None:
        yield from allocation.findings_for_script(slurm)
        return
    yield from allocation.findings_for(slurm, job, request)
    network = slurm.option("network")
    if job.config.use_sharp and not (network and "sharp" in network.value):
        message = "SHARP is on, but Slurm was not asked for it. Set the executor's network='sharp'."
        yield error("sharp-not-requested", message)
    lead_s = request.pins.get(RunOptions.save_lead_s)
    callbacks = get(get(recipe, "trainer"), "callbacks", [])
    kinds = map(class_of, callbacks if isinstance(callbacks, list | tuple) else [callbacks])
    marks_its_end = any(get(kind, "__name__") == "FaultToleranceCallback" for kind in kinds)
    yield from saving.findings_for(slurm, job, save_lead_s(job) if lead_s is None else lead_s, marks_its_end)


def repeat_before_shipping(slurm: SlurmTask, recipe: Any, task: Task, script_env: Mapping[str, str]) -> None:
    """Arranges a last look at the executor. Later plugins may add a secret, as W&B's does, or change the launcher."""
    launcher = slurm.launcher

    def look_again() -> None:
        secrets.close_folder(slurm.executor, script_env)
        if slurm.launcher == launcher:
            return
        findings = list(findings_for(slurm, recipe, task.job, task.request))
        ranks = allocation.size_of(slurm).ranks_per_node
        if task.job and task.job.gpus_per_node != ranks:
            message = f"The plan is for {task.job.gpus_per_node} ranks a node, but a later plugin made them {ranks}."
            findings.append(error("executor-size", f"{message} List that plugin before PerfEnvPlugin."))
        raise_errors(findings)
        print_findings(findings)

    before_shipping(slurm.executor, look_again)
