"""Puts the boot stage in front of a job, in the way that each executor allows."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import nemo_run as run

from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.node.python_startup import HOOK_FOLDER, NEAREST_VARIABLE
from nemo_overlap.plan.findings import Finding, error, note
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plugins import allocation, batch_script, secrets, variables
from nemo_overlap.plugins.images import image_of
from nemo_overlap.plugins.shipping import FOLDER, WithBootStage
from nemo_overlap.plugins.slurm_options import SlurmTask
from nemo_overlap.sources import find_source

# NeMo-Run mounts the job's folder here or, without a container, rewrites this to the folder's real path.
_SHIPPED_BOOT = ["python", f"/nemo_run/{FOLDER}"]
_INSTALLED_BOOT = ["python", "-m", "nemo_overlap.node.boot"]
_FROM_THE_EXECUTOR = Why("The executor starts so many.", "derived")
_OUR_CONTAINER_ENV = f"--container-env={JOB_VARIABLE},"


def size_of(executor: Any, index: int) -> Pins:
    """Returns the keys that the executor fixes for the task at `index` of its group."""
    if isinstance(executor, run.SlurmExecutor):
        nodes, _, ranks = allocation.size_of(SlurmTask(executor, index))
    else:
        try:
            nodes, ranks = executor.nnodes(), executor.nproc_per_node()
        except NotImplementedError:
            return Pins()
    size = Pins().pin(Job.num_nodes, nodes, _FROM_THE_EXECUTOR)
    # With one plain local task, Lightning starts the other ranks itself.
    if isinstance(executor, run.LocalExecutor) and not launches_ranks(executor):
        return size
    return size.pin(Job.gpus_per_node, ranks, _FROM_THE_EXECUTOR)


def launches_ranks(executor: Any) -> bool:
    return isinstance(executor.launcher, str | run.Torchrun | run.FaultTolerance)


def findings_for(executor: Any, index: int, script_env: Mapping[str, str], is_installed: bool) -> Iterator[Finding]:
    """Checks what holds for scripts and recipes alike. Once the boot stage `is_installed`, the variables are quoted."""
    if executor is None:
        return
    is_slurm = isinstance(executor, run.SlurmExecutor)
    ships = is_slurm and not executor.packager.symlink_from_remote_dir
    if script_env or not is_installed:
        yield from secrets.findings_for(secrets.secret_names(executor, script_env), folder_is_closed=ships)
    if not is_slurm:
        return
    yield from _version_findings(SlurmTask(executor, index))
    if is_installed:
        return
    holders = (executor, *executor.resource_group)
    env = {name: value for holder in holders for name, value in holder.env_vars.items()}
    yield from variables.findings_for(env, contained=any(image_of(executor, i) for i in range(len(holders))))
    yield from batch_script.findings_for(executor)
    if not ships:
        yield note("not-shipped", "With symlink_from_remote_dir nothing is shipped. Install nemo-overlap there.")


def _version_findings(task: SlurmTask) -> Iterator[Finding]:
    """Refuses a Slurm job without a container under NeMo-Run before 0.9, which writes a container's paths into it."""
    if _is_contained(task):
        return
    if (source := find_source("nemo_run")) and "--chdir" not in (source.read("core/execution/slurm.py") or ""):
        message = (
            f"NeMo-Run {source.version} cannot start a Slurm job without a container. Set the executor's "
            "container_image, or submit from an environment with: pip install 'nemo-run==0.11.*'"
        )
        yield error("unsupported-version", message)


def _is_contained(task: SlurmTask) -> bool:
    return bool(image_of(task.executor, task.index) or task.on_srun("container-name"))


def install_on_slurm(executor: Any, encoded: str, already_escaped: Iterable[str], script_env: Iterable[str]) -> None:
    """Installs the boot stage. `script_env` names the variables that a script brings along itself."""
    if not executor.packager.symlink_from_remote_dir and not isinstance(executor.packager, WithBootStage):
        executor.packager = WithBootStage(inner=executor.packager, debug=executor.packager.debug)
    boot = _SHIPPED_BOOT if isinstance(executor.packager, WithBootStage) else _INSTALLED_BOOT
    # In a group with resource requests of their own, NeMo-Run reads these from each request.
    for target in (executor, *executor.resource_group):
        names = variables.passed_into_container(executor.env_vars | target.env_vars | dict.fromkeys(script_env, ""))
        target.env_vars = variables.exports(target.env_vars, encoded, already_escaped)
        users = [word for word in _without(target.srun_args or [], boot) if not word.startswith(_OUR_CONTAINER_ENV)]
        if target.container_image:
            target.container_env = list(dict.fromkeys([*(target.container_env or []), *names]))
        elif any(word.startswith(("--container-image", "--container-name")) for word in users):
            users.append(f"--container-env={','.join(names)}")  # NeMo-Run writes none without container_image
        target.srun_args = [*users, *boot]  # last, because srun takes the first word that is no option for its command


def _without(words: list[str], run_of_words: list[str]) -> list[str]:
    for start in range(len(words)):
        if words[start : start + len(run_of_words)] == run_of_words:
            return words[:start] + words[start + len(run_of_words) :]
    return words


def run_in_this_environment(executor: Any) -> None:
    """NeMo-Run starts plain `python` or `torchrun`, which are others if this environment was never activated."""
    executor.env_vars.setdefault("PATH", os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def install_locally(executor: Any, encoded: str, already_escaped: Iterable[str]) -> None:
    env = executor.env_vars
    for name in env.keys() - set(already_escaped):
        env[name] = str(env[name]).replace("$", "$$")  # the launcher halves these, and would fill in `${app_id}`
    others = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join([HOOK_FOLDER, *(entry for entry in others if entry and entry != HOOK_FOLDER)])
    env[JOB_VARIABLE] = encoded
    if NEAREST_VARIABLE in os.environ:  # a booted script submits this job, which must boot by itself
        env[NEAREST_VARIABLE] = ""
