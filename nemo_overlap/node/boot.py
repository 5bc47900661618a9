"""The boot stage: probes the GPU, resolves the plan and sets its variables, all before torch is imported."""

import importlib.util
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nemo_overlap import __version__, versions
from nemo_overlap.node import binding, checkpoints, lock, task_findings
from nemo_overlap.node.agreement import Vote
from nemo_overlap.node.going_back import GoBack, to_resume_from
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE, Node, Submission
from nemo_overlap.node.network import site_network
from nemo_overlap.node.probe import Probe, node_name, probe
from nemo_overlap.node.python_startup import EMULATED_VARIABLE, HIDDEN_VARIABLE, HOOK_FOLDER, NEAREST_VARIABLE
from nemo_overlap.node.roster import Roster
from nemo_overlap.node.run_record import read_resume_state
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError, error, raise_errors, warning
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.rules.environment import script_environment
from nemo_overlap.plan.rules.host_memory import host_memory_findings
from nemo_overlap.plan.rules.variables import MANAGED

_HOOK_IN_ANY_COPY = "nemo_overlap/node/site"  # the outer stage may have run from the shipped one
_OF_THIS_NODE = ("node-differs", "few-cpus")  # every other finding is printed by the first task alone


def say(message: str) -> None:
    # One write, so that the lines of many tasks do not interleave.
    sys.stderr.write(f"nemo-overlap: {message}\n")
    sys.stderr.flush()


def inspect_node(task: Task, in_time: bool = True, probed: Probe | None = None) -> Node:
    inherited = {name: os.environ[name] for name in MANAGED if name in os.environ and name not in task.request.env}
    job = task.job
    resume_state = None
    if job and job.saves and job.run_dir:
        step = task.request.pins[RunOptions.resume_step]
        going_back = GoBack(step, task.keys_digest) if step else None
        if checkpoint := to_resume_from(Path(job.run_dir, checkpoints.FOLDER), going_back):
            resume_state = read_resume_state(job.run_dir, checkpoint.path)
    # A node that is only emulated stands for the cluster, whose libraries are not those that are here.
    libraries = versions.library_versions() if task.request.pins[RunOptions.tuned] and probed is None else {}
    if job and job.rehearsal:
        probed = None
    elif probed is None:
        probed = probe()
    return Node(task, probed, inherited, resume_state, _torch_version(), in_time, site_network(), libraries)


def _torch_version() -> tuple[int, int] | None:
    """Finds torch's version, without importing it."""
    spec = importlib.util.find_spec("torch")
    source = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    version = re.search(r"__version__ = .(\d+)\.(\d+)", source.read_text()) if source and source.exists() else None
    return (int(version[1]), int(version[2])) if version else None


def boot(task: Task, roster: Roster | None = None, probed: Probe | None = None) -> None:
    """Prepares this process's environment for `task`. Raises JobError if the task cannot run here.

    `probed` stands for the driver's answer, on a node that is only emulated.
    """
    _forget_outer_boot()
    _check_libraries(task)
    # The trainer takes the lock, and this only spares a second job the wait. A command under `exec` may not train.
    if task.submitted and task.job and task.job.recipe and task.job.saves and task.job.run_dir:
        lock.require_free(task.job.run_dir)
    node = inspect_node(task, probed=probed)
    first = all(os.environ.get(rank, "0") == "0" for rank in ("SLURM_PROCID", "RANK"))
    if plan := node.booted_plan():
        if roster and roster.join(Vote.of(plan)):
            roster.call_the_roll(plan.job.startup_timeout_s, say, plan.job.run_dir)
        env, title = plan.env, plan.title
        findings = (*plan.findings, *task_findings.on_slurm(plan.job), *task_findings.in_its_folder(plan.job))
        findings += tuple(host_memory_findings(plan))
    else:
        decisions = script_environment(task.request, node.hardware)
        env, findings, title = decisions.env, tuple(decisions.findings), f"a script on {node.hardware.gpu.key}"
    raise_errors(findings)
    os.environ.update(env)
    os.environ[NODE_VARIABLE] = node.encode()
    if task.job and task.job.rehearsal:
        _hide_cuda(task.job.emulated)

    lines = [f"{node_name()}: {title}; {' '.join(f'{name}={value}' for name, value in env.items())}"]
    lines += [str(finding) for finding in findings if first or finding.code in _OF_THIS_NODE]
    if os.environ.get("SLURM_LOCALID", "0") == "0":  # a node's other tasks would say the same
        say("\n".join(lines))
    _bind_ranks(node)


def _forget_outer_boot() -> None:
    """Removes what an earlier boot stage left for ranks, such as that of a script which calls `nemo-overlap exec`."""
    if os.environ.pop(NEAREST_VARIABLE, None):
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if not entry.endswith(_HOOK_IN_ANY_COPY))


def _bind_ranks(node: Node) -> None:
    job, nearest = node.task.job, node.probe.nearest if node.probe else ()
    if not (node.task.request.pins[RunOptions.numa_binding] and any(each.cpus for each in nearest)):
        return
    unbound, is_rank = binding.placement(), binding.is_one_rank(job)
    if is_rank:
        say_of_this_node(binding.bind_this_rank(nearest))
    # A script, or the command of `exec`, may start a torchrun that we cannot see.
    surely_a_rank = binding.started_by_torchrun() or (is_rank and job and node.task.submitted)
    if not surely_a_rank:
        binding.leave_for_the_ranks(nearest, unbound)
        _put_on_python_path(HOOK_FOLDER)


def say_of_this_node(message: str | None) -> None:
    if message:
        say(f"{node_name()}: {message}.")


def _check_libraries(task: Task) -> None:
    if task.job is None:  # a script need not use NeMo at all
        return
    if task.job.on_bridge:
        versions.require_bridge()
    elif task.submitted:
        versions.require_for_saved_job(str(Path.cwd()), task.job.recipe)
    else:
        versions.require_if_installed()


def _hide_cuda(emulated: bool) -> None:
    """Hides the GPUs, Transformer Engine and Apex. Megatron would choose their kernels as it is imported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if emulated:
        from nemo_overlap.emulator.te_source import find_source  # a GPU run never loads the emulator

        os.environ |= {HIDDEN_VARIABLE: "", EMULATED_VARIABLE: str(find_source())}
    else:
        os.environ[HIDDEN_VARIABLE] = "transformer_engine apex"
    _put_on_python_path(HOOK_FOLDER)


def _put_on_python_path(folder: str | None) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def submitted_task(command: Sequence[str]) -> Task:
    """Finds the task that `command` runs. NeMo-Run numbers the files of a group's tasks NAME-0, NAME-1 and so on."""
    submission = Submission.decode(os.environ.get(JOB_VARIABLE, ""))
    if submission.version != __version__:
        message = f"The job was checked by nemo-overlap {submission.version}, but {node_name()} runs {__version__}"
        say(str(warning("version-differs", f"{message}, whose plan may differ. Install the same one on both.")))
    tasks = submission.tasks
    if len(tasks) == 1:
        return tasks[0]
    numbered = re.search(r"-(\d+)(?:_fn_or_script|\.sh)\b", " ".join(command))
    if numbered and int(numbered[1]) < len(tasks):
        return tasks[int(numbered[1])]
    # A script that is given by its path carries no number, and all scripts of a group get the same treatment.
    if script := next((task for task in tasks if task.job is None), None):
        return script
    message = (
        f"Cannot tell which of the group's {len(tasks)} tasks this command runs: {' '.join(command)!r:.300}. "
        "Add each recipe to the experiment by itself, and not as one of a group."
    )
    raise JobError(error("bad-handoff", message))


def replace_process(command: Sequence[str]) -> NoReturn:
    # Python ignores these two, and a program that it becomes would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as problem:
        raise JobError(error("bad-command", f"Cannot run {command[0]!r}: {problem.strerror}. Check PATH.")) from None


def node_for(digest: str) -> Node | None:
    """Returns what this process knows of its node, if it runs the task with this digest; None on a login node."""
    node = Node.of_this_process()
    if node and node.task.digest == digest:
        return node
    tasks = Submission.decode(os.environ[JOB_VARIABLE]).tasks if JOB_VARIABLE in os.environ else ()
    if task := next((task for task in tasks if task.digest == digest), None):
        node = inspect_node(task, in_time=False)  # an executor without a boot stage: late for CUDA, but not for NCCL
        os.environ[NODE_VARIABLE] = node.encode()
        if plan := node.booted_plan():
            os.environ.update({name: value for name, value in plan.env.items() if name.startswith("NCCL_")})
        return node
    if node and node.task.job and node.task.submitted:  # a script, or a command under `exec`, may submit others
        message = (
            f"This process was booted for task {node.task.digest}, but loads a recipe that was submitted as "
            f"{digest or 'none'}, whose layout would not suit this node. Submit the recipe again, with PerfEnvPlugin."
        )
        raise JobError(error("bad-handoff", message))
    return None


def main(shipped_to: str | None = None) -> NoReturn:
    """Boots, then becomes the command that srun was given. `shipped_to` holds the job's copy of this package."""
    command = sys.argv[1:]
    step = ".".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    try:
        boot(submitted_task(command), Roster(Path(shipped_to, "roster", step)) if shipped_to else None)
        _put_on_python_path(shipped_to)
        replace_process(command)
    except JobError as problem:
        say(f"{node_name()} cannot start the job.\n{problem}")
        sys.exit(1)


if __name__ == "__main__":
    main()
