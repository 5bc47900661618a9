"""Puts the boot stage in front of a job, in the way that each executor allows."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import nemo_run as run

from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.node.python_startup import HOOK_FOLDER
from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.rules.variables import MANAGED
from nemo_overlap.plugins.images import image_of
from nemo_overlap.plugins.shipping import FOLDER, WithBootStage
from nemo_overlap.sources import find_source

# NeMo-Run mounts the job's folder here or, without a container, rewrites this to the folder's real path.
_SHIPPED_BOOT = ["python", f"/nemo_run/{FOLDER}"]
_INSTALLED_BOOT = ["python", "-m", "nemo_overlap.node.boot"]
_FROM_THE_EXECUTOR = Why("The executor starts so many.", "derived")
_MACROS = "head_node_ip_var|nproc_per_node_var|num_nodes_var|node_rank_var|het_group_host_var"


def size_of(executor: Any, index: int) -> Pins:
    """Returns the keys that the executor fixes for the task at `index` of its group."""
    try:
        nodes, ranks = executor.nnodes(), executor.nproc_per_node()
    except NotImplementedError:
        return Pins()
    if index < len(groups := getattr(executor, "resource_group", ())) and isinstance(executor, run.SlurmExecutor):
        nodes = groups[index].nodes
    size = Pins().pin(Job.num_nodes, nodes, _FROM_THE_EXECUTOR)
    # With one plain local task, Lightning starts the other ranks itself.
    if isinstance(executor, run.LocalExecutor) and not launches_ranks(executor):
        return size
    return size.pin(Job.gpus_per_node, ranks, _FROM_THE_EXECUTOR)


def launches_ranks(executor: Any) -> bool:
    return isinstance(executor.launcher, str | run.Torchrun | run.FaultTolerance)


def findings_for(executor: Any, index: int) -> Iterator[Finding]:
    """Refuses a Slurm job without a container under NeMo-Run before 0.9, which writes a container's paths into it."""
    if not isinstance(executor, run.SlurmExecutor) or image_of(executor, index):
        return
    if any(word.startswith("--container-name") for word in executor.srun_args or ()):
        return
    if (source := find_source("nemo_run")) and "--chdir" not in (source.read("core/execution/slurm.py") or ""):
        message = (
            f"NeMo-Run {source.version} cannot start a Slurm job without a container. Set the executor's "
            "container_image, or submit from an environment with: pip install 'nemo-run==0.11.*'"
        )
        yield error("unsupported-version", message)


def install_on_slurm(executor: Any, encoded: str, already_escaped: Iterable[str]) -> None:
    if not executor.packager.symlink_from_remote_dir and not isinstance(executor.packager, WithBootStage):
        executor.packager = WithBootStage(inner=executor.packager, debug=executor.packager.debug)
    boot = _SHIPPED_BOOT if isinstance(executor.packager, WithBootStage) else _INSTALLED_BOOT
    # In a group with resource requests of their own, NeMo-Run reads these from each request.
    for target in (executor, *executor.resource_group):
        done = set(already_escaped) | {JOB_VARIABLE}
        escaped = {name: value if name in done else for_sbatch(name, value) for name, value in target.env_vars.items()}
        target.env_vars = escaped | {JOB_VARIABLE: encoded}
        # It must come last: srun takes the first word that is no option for its command.
        target.srun_args = [*_without(target.srun_args or [], boot), *boot]
        if target.container_image:  # without this, the image's value of a variable wins over the job's
            target.container_env = list(dict.fromkeys([*(target.container_env or []), JOB_VARIABLE, *MANAGED]))


def _without(words: list[str], run_of_words: list[str]) -> list[str]:
    for start in range(len(words)):
        if words[start : start + len(run_of_words)] == run_of_words:
            return words[:start] + words[start + len(run_of_words) :]
    return words


def for_sbatch(name: str, value: Any) -> str:
    """Quotes a value. NeMo-Run writes `export NAME=value` with no quoting, after it has turned `$$` into `$`.

    Two kinds of reference stay live: to the variable itself, as in `PATH=/x:$PATH`, and NeMo-Run's own macros.
    """
    itself = re.escape(name)
    pieces = re.split(rf"(\$\{{{itself}\}}|\${itself}\b|(?:\$\$)?\$\{{(?:{_MACROS})\}})", str(value))
    pieces[0::2] = [shlex.quote(text).replace("$", "$''") if text else "" for text in pieces[0::2]]
    pieces[1::2] = [f'"{reference}"' for reference in pieces[1::2]]
    return "".join(pieces)


def install_locally(executor: Any, encoded: str, already_escaped: Iterable[str]) -> None:
    env = executor.env_vars
    for name in env.keys() - set(already_escaped):
        env[name] = str(env[name]).replace("$$", "$$$$")  # the launcher halves these
    others = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join([HOOK_FOLDER, *(entry for entry in others if entry and entry != HOOK_FOLDER)])
    env[JOB_VARIABLE] = encoded
