"""The plugin that checks a job, and arranges for its compute nodes to finish the plan."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import nemo_run as run

from nemo_overlap.graph.check import plan_for
from nemo_overlap.graph.late import prepare_for_node
from nemo_overlap.graph.parts import parts_of, record_of
from nemo_overlap.graph.read import Reading, read_recipe
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission, Task
from nemo_overlap.plan.environment import (
    MANAGED,
    STOCK_PLUGIN_LEFT_OVER,
    STOCK_PLUGIN_WRITES,
    script_environment,
    written_by_stock_plugin,
)
from nemo_overlap.plan.findings import Finding, JobError, error, note, raise_errors, warning
from nemo_overlap.plan.hardware import GPUS, Hardware
from nemo_overlap.plan.keys import parse_keys
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.resume import save_lead_s
from nemo_overlap.plan.values import count
from nemo_overlap.plugins import batch_script, executors, images


@dataclass(kw_only=True)
class PerfEnvPlugin(run.Plugin):
    """Refuses a job that cannot run, ships this package, and sets the job's variables on the compute node.

    Takes the arguments of NeMo's `PerfEnvPlugin`, and replaces it. A variable in the executor's `env_vars` is kept.

    Attributes:
        enable_layernorm_sm_margin, layernorm_sm_margin: the SMs that norm kernels leave to collectives.
        enable_vboost: on Slurm, shift GPU power from memory to the cores while the job runs. Needs sudo.
        nccl_pp_comm_chunksize: bytes in a chunk of a pipeline send; by default 2 MiB.
        gpu_sm100_or_newer: only for executors without a boot stage. Elsewhere the node's own GPU decides.
        user_buffer_registration: register data-parallel buffers with NCCL. By default the recipe decides.
        tp, pp, cp, fsdp: the layout of a `run.Script`, which cannot be read.
        image_check: False lets a recipe into an image whose tag is known not to work, because you have repaired it.
    """

    enable_layernorm_sm_margin: bool = True
    layernorm_sm_margin: int = 16
    enable_vboost: bool = False
    nccl_pp_comm_chunksize: int | None = None
    gpu_sm100_or_newer: bool | None = None
    user_buffer_registration: bool | None = None
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    fsdp: bool | None = None
    image_check: bool = True

    def setup(self, task: Any, executor: Any) -> None:
        # NeMo-Run calls this once for each task of a group, with the executor that they share.
        seen: list[Any] = vars(executor).setdefault("_nemo_overlap_tasks", [])
        index = next((i for i, other in enumerate(seen) if other is task), len(seen))
        earlier = Submission.decode(executor.env_vars[JOB_VARIABLE]) if JOB_VARIABLE in executor.env_vars else None

        request, findings = self._request(task, executor, earlier)
        findings += executors.findings_for(executor, index)
        if parts_of(task):
            reading, plan = self._review(task, executor, request, index)
            entry, findings = Task(reading.job, reading.request), [*findings, *plan.findings]
        else:
            layout = parse_keys({"tp": self.tp, "pp": self.pp, "cp": self.cp, "fsdp": self.fsdp})
            entry, plan = Task(None, replace(request, layout=layout | request.layout)), None
        raise_errors(findings)
        if plan:
            prepare_for_node(task, reading, plan, entry.digest)

        tasks = list(earlier.tasks[: len(seen)] if earlier else ())
        seen[index : index + 1], tasks[index : index + 1] = [task], [entry]
        findings += self._install(executor, tuple(tasks), earlier.escaped if earlier else ())
        for finding in findings:
            print(f"nemo-overlap: {finding}", file=sys.stderr)

    def preview(self, task: Any, executor: Any | None) -> Plan:
        """The plan that `setup` would check. Changes nothing."""
        request, findings = self._request(task, executor, None)
        findings += executors.findings_for(executor, 0)
        plan = self._review(task, executor, request, 0)[1]
        return replace(plan, findings=(*findings, *plan.findings))

    def _request(self, task: Any, executor: Any | None, earlier: Submission | None) -> tuple[Request, list[Finding]]:
        given = (executor.env_vars if executor else {}) | (task.env if isinstance(task, run.Script) else {})
        env = {name.upper(): str(value) for name, value in given.items() if name.upper() in MANAGED}
        findings = []
        if earlier:  # by now the executor's values are quoted, and some are ours
            env = earlier.tasks[0].request.env
        elif written_by_stock_plugin(env):
            findings.append(STOCK_PLUGIN_LEFT_OVER)
            env = {name: value for name, value in env.items() if name not in STOCK_PLUGIN_WRITES}
        request = Request(
            layout={"buffer_registration": True} if self.user_buffer_registration else {},
            env=env,
            layernorm_sm_margin=self._number("layernorm_sm_margin", 0, 128)
            if self.enable_layernorm_sm_margin
            else None,
            p2p_chunk_size=self._number("nccl_pp_comm_chunksize", 2, 2**31),
        )
        return request, findings

    def _number(self, name: str, smallest: int, largest: int) -> int | None:
        value = getattr(self, name)
        try:
            number: int | None = None if value is None else count(smallest, largest)(value)
        except ValueError as rule:
            raise JobError(error("bad-value", f"PerfEnvPlugin({name}={value!r}): it {rule}.")) from None
        return number

    def _review(self, task: Any, executor: Any | None, base: Request, index: int) -> tuple[Reading, Plan]:
        size = executors.size_of(executor, index) if executor else {}
        reading = read_recipe(task, size)
        job, own = reading.job, reading.request
        findings = list(reading.findings)
        actual = {"num_nodes": job.num_nodes, "num_gpus_per_node": job.gpus_per_node}
        for key, field in (("num_nodes", "nodes"), ("num_gpus_per_node", "ntasks_per_node")):
            if size.get(key, actual[key]) != actual[key]:
                message = f"The recipe has {key}={actual[key]}, but the executor starts {size[key]} ({field})."
                findings.append(
                    error("executor-size", f"{message} Make them equal; our recipes follow if it is unset.")
                )
        findings += images.findings_for(images.image_of(executor, index), refuse=self.image_check)
        if isinstance(executor, run.SlurmExecutor):
            lead_s = (record_of(task) or {}).get("keys", {}).get("save_lead_s", save_lead_s(job))
            findings += batch_script.findings_for(executor, job, lead_s)
        if executor and executors.launches_ranks(executor):
            job = replace(job, launcher="torchrun")
        request = replace(own.with_environment_of(base), layout=own.layout | base.layout)
        reading = reading._replace(job=job, request=request, findings=findings)
        return reading, plan_for(reading)

    def _install(self, executor: Any, tasks: tuple[Task, ...], escaped: tuple[str, ...]) -> list[Finding]:
        encoded = Submission(tasks, tuple(sorted({*executor.env_vars, "PYTHONPATH"} - {JOB_VARIABLE}))).encode()
        findings = []
        if self.enable_vboost and not isinstance(executor, run.SlurmExecutor):
            findings.append(warning("vboost-needs-slurm", "enable_vboost=True does nothing on this executor."))
        if isinstance(executor, run.SlurmExecutor):
            executors.install_on_slurm(executor, encoded, escaped)
            requeue = any(task.job and task.job.saves for task in tasks)
            batch_script.add_lines(executor, vboost=self.enable_vboost, requeue=requeue)
        elif isinstance(executor, run.LocalExecutor):
            executors.install_locally(executor, encoded, escaped)
        else:
            executor.env_vars[JOB_VARIABLE] = encoded
            return [*findings, self._set_variables_now(executor, tasks[-1])]
        if self.gpu_sm100_or_newer is not None:
            findings.append(note("gpu-flag-ignored", "gpu_sm100_or_newer is ignored: the node's own GPU decides."))
        return findings

    def _set_variables_now(self, executor: Any, task: Task) -> Finding:
        """For an executor without a boot stage: the variables on which all GPUs that the job may get agree."""
        gpus = [gpu for gpu in GPUS.values() if self.gpu_sm100_or_newer in (None, gpu.blackwell_or_newer)]
        if task.job and task.job.gpu != "auto":
            gpus = [GPUS[task.job.gpu]]
        envs = [env for gpu in gpus if (env := _variables(task, Hardware(gpu))) is not None]
        names = {name for env in envs for name in env}
        lost = sorted(name for name in names if any(env.get(name) != envs[0].get(name) for env in envs))
        for name in names - set(lost):
            executor.env_vars.setdefault(name, envs[0][name])
        message = (
            f"{type(executor).__name__} has no boot stage. nemo-overlap is not shipped, so install it in the image; "
            "the layout is still chosen on the node."
        )
        if lost:
            message += (
                f" These depend on the GPU and stay unset: {', '.join(lost)}. Name the GPU with gpu= to get them."
            )
        return (warning if lost else note)("no-boot-stage", message)


def _variables(task: Task, hardware: Hardware) -> dict[str, str] | None:
    if task.job is None:
        return script_environment(task.request, hardware).env
    plan = resolve(task.job, hardware, task.request, advise=False)
    return plan.env if plan.ok else None
