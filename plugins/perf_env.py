"""The plugin that checks a job, and arranges for its compute nodes to finish the plan."""

from dataclasses import dataclass, replace
from typing import Any

import nemo_run as run

from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import Finding, JobError, error, note, print_findings, raise_errors, warning
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.parsing.values import count
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, layout_pins
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.reading import Reading
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.site_network import UNSEEN
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.environment import script_environment
from nemo_overlap.plan.rules.variables import MANAGED
from nemo_overlap.plugins import batch_script, executors, images, slurm_checks, variables
from nemo_overlap.plugins.frameworks import framework_of, words_that_a_shell_would_change
from nemo_overlap.plugins.slurm_options import SlurmTask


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
        numa_binding: False leaves the ranks unbound, as the key of that name does for one of our recipes.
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
    numa_binding: bool | None = None

    def setup(self, task: Any, executor: Any) -> None:
        # NeMo-Run calls this once for each task of a group, with the executor that they share.
        seen: list[Any] = vars(executor).setdefault("_nemo_overlap_tasks", [])
        index = next((i for i, other in enumerate(seen) if other is task), len(seen))
        earlier = Submission.decode(executor.env_vars[JOB_VARIABLE]) if JOB_VARIABLE in executor.env_vars else None

        request, findings = self._request(task, executor, earlier)
        script_env = task.env if isinstance(task, run.Script) else {}
        slurm = SlurmTask(executor, index) if isinstance(executor, run.SlurmExecutor) else None
        findings += executors.findings_for(executor, index, script_env, is_installed=earlier is not None)
        if framework := framework_of(task):
            reading, plan = self._review(task, executor, request, index)
            findings += plan.findings
            raise_errors(findings)
            entry = Task(reading.job, reading.request)
            framework.prepare(task, reading, plan, entry.digest)
        else:
            entry = Task(None, request.with_fallbacks(self._scripts_layout()))
            findings += slurm_checks.findings_for(slurm, task, None, request) if slurm else []
            raise_errors(findings)

        others = earlier.tasks[: len(seen)] if earlier else ()
        if index == len(seen):
            seen.append(task)
        tasks = (*others[:index], entry, *others[index + 1 :])
        if isinstance(executor, run.LocalExecutor) and not isinstance(task, run.Script):  # a script names its own
            executors.run_in_this_environment(executor)
        scripts_names = [name for each in seen if isinstance(each, run.Script) for name in each.env]
        findings += self._install(executor, tasks, earlier.escaped if earlier else (), scripts_names)
        if slurm:
            slurm_checks.repeat_before_shipping(slurm, task, entry, script_env)
        print_findings(findings)

    def preview(self, task: Any, executor: Any | None) -> Plan:
        """Returns the plan that `setup` would check, and changes nothing."""
        request, findings = self._request(task, executor, None)
        findings += executors.findings_for(executor, 0, {}, is_installed=False)
        plan = self._review(task, executor, request, 0)[1]
        return replace(plan, findings=(*findings, *plan.findings))

    def _request(self, task: Any, executor: Any | None, earlier: Submission | None) -> tuple[Request, list[Finding]]:
        given = (executor.env_vars if executor else {}) | (task.env if isinstance(task, run.Script) else {})
        env = {name.upper(): str(value) for name, value in given.items() if name.upper() in MANAGED}
        findings = []
        if earlier:  # by now the executor's values are quoted, and some are ours
            env = earlier.tasks[0].request.env
        elif nemo_quirks.written_by_plugin(env):
            findings.append(nemo_quirks.PLUGIN_LEFT_OVER)
            env = {name: value for name, value in env.items() if name not in nemo_quirks.PLUGIN_WRITES}
        margin = self._number("layernorm_sm_margin", 0, 128) if self.enable_layernorm_sm_margin else None
        registration = layout_pins(buffer_registration=True) if self.user_buffer_registration else Pins()
        request = Request(
            pins=registration | user_pins({RunOptions.numa_binding.name: self.numa_binding}),
            env=env,
            layernorm_sm_margin=margin,
            p2p_chunk_size=self._number("nccl_pp_comm_chunksize", 2, 2**31),
        )
        return request, findings

    def _scripts_layout(self) -> Pins:
        stated = {
            Layout.tp.name: self.tp,
            Layout.pp.name: self.pp,
            Layout.cp.name: self.cp,
            Layout.fsdp.name: self.fsdp,
        }
        return user_pins(stated)

    def _number(self, name: str, smallest: int, largest: int) -> int | None:
        value = getattr(self, name)
        try:
            number: int | None = None if value is None else count(smallest, largest)(value)
        except ValueError as rule:
            raise JobError(error("bad-value", f"PerfEnvPlugin({name}={value!r}): it {rule}.")) from None
        return number

    def _review(self, task: Any, executor: Any | None, base: Request, index: int) -> tuple[Reading, Plan]:
        size = executors.size_of(executor, index) if executor else Pins()
        if (framework := framework_of(task)) is None:
            message = "Expected a NeMo recipe, or a run.Script of the module nemo_overlap.bridge. Pass one of those."
            raise JobError(error("not-megatron", message))
        reading = framework.read(task, size)
        job, own = reading.job, reading.request
        findings = list(reading.findings)
        for key, field in ((Job.num_nodes, "nodes"), (Job.gpus_per_node, "ntasks_per_node")):
            if key in size and size[key] != key.of(job):
                message = f"The recipe has {key.name}={key.of(job)}, but the executor starts {size[key]} ({field})."
                way_out = "Unset it, and it follows" if job.recipe else f"Give with_overlap {key.name}={size[key]}"
                findings.append(error("executor-size", f"{message} {way_out}; or change the executor."))
        image = images.image_of(executor, index)
        if job.on_bridge:
            findings += images.findings_for_bridge(image, self.image_check)
            if isinstance(executor, run.SlurmExecutor) and not executors.launches_ranks(executor):
                findings += words_that_a_shell_would_change(task)
        else:
            findings += images.findings_for(image, self.image_check, job.recipe)
        if isinstance(executor, run.SlurmExecutor):
            findings += slurm_checks.findings_for(SlurmTask(executor, index), task, job, own)
        if executor and executors.launches_ranks(executor):
            job = replace(job, launcher="torchrun")
        request = own.with_environment_of(replace(base, env=base.env | own.env)).with_pins(base.pins)
        reading = reading._replace(job=job, request=request, findings=findings)
        return reading, framework.plan(task, reading)

    def _install(
        self, executor: Any, tasks: tuple[Task, ...], escaped: tuple[str, ...], script_env: list[str]
    ) -> list[Finding]:
        names = {name for each in (executor, *getattr(executor, "resource_group", ())) for name in each.env_vars}
        encoded = Submission(tasks, tuple(sorted({*names, "PYTHONPATH"} - {*variables.OURS}))).encode()
        findings = []
        if self.enable_vboost and not isinstance(executor, run.SlurmExecutor):
            findings.append(warning("vboost-needs-slurm", "enable_vboost=True does nothing on this executor."))
        if isinstance(executor, run.SlurmExecutor):
            executors.install_on_slurm(executor, encoded, escaped, script_env)
            requeue = any(task.job and task.job.saves for task in tasks)
            closing = all(task.job and task.job.recipe for task in tasks)
            batch_script.add_lines(executor, vboost=self.enable_vboost, requeue=requeue, closing=closing)
        elif isinstance(executor, run.LocalExecutor):
            executors.install_locally(executor, encoded, escaped)
        else:
            executor.env_vars[JOB_VARIABLE] = encoded
            return [*findings, self._set_variables_now(executor, tasks[-1])]
        if self.gpu_sm100_or_newer is not None:
            findings.append(note("gpu-flag-ignored", "gpu_sm100_or_newer is ignored: the node's own GPU decides."))
        return findings

    def _set_variables_now(self, executor: Any, task: Task) -> Finding:
        """Sets the variables on which all GPUs that the job may get agree, for an executor without a boot stage."""
        gpus = [gpu for gpu in GPUS.values() if self.gpu_sm100_or_newer in (None, gpu.blackwell_or_newer)]
        if task.job and task.job.gpu != "auto":
            gpus = [GPUS[task.job.gpu]]
        envs = [env for gpu in gpus if (env := _variables(task, Hardware(gpu, network=UNSEEN))) is not None]
        names = {name for env in envs for name in env}
        lost = sorted(name for name in names if any(env.get(name) != envs[0].get(name) for env in envs))
        for name in names - set(lost):
            executor.env_vars.setdefault(name, envs[0][name])
        message = (
            f"{type(executor).__name__} has no boot stage. nemo-overlap is not shipped, so install it in the image; "
            "the layout and NCCL's defaults are chosen on the node for one of our recipes, and left alone otherwise."
        )
        if lost:
            message += (
                f" These depend on the GPU and stay unset: {', '.join(lost)}. Name the GPU with gpu= to get them."
            )
        report = warning if lost else note
        return report("no-boot-stage", message)


def review(plugin: PerfEnvPlugin, recipe: Any, executor: Any) -> Reading:
    """Reads a recipe as the plugin would submit it, and changes nothing."""
    return plugin._review(recipe, executor, plugin._request(recipe, executor, None)[0], 0)[0]


def _variables(task: Task, hardware: Hardware) -> dict[str, str] | None:
    if task.job is None:
        return script_environment(task.request, hardware).env
    plan = resolve(task.job, hardware, task.request, advise=False)
    return plan.env if plan.ok else None
