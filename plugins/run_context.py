"""How the `nemo` command runs one of our recipes: with its plugin, and checked even in a dry run."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import nemo_run as run
from nemo.lightning.run import plugins as stock
from nemo_run.cli.api import RunContext, RunContextError
from torchx.specs import AppState

from nemo_overlap.graph.late import prepare_for_node
from nemo_overlap.graph.on_node import apply_nodes_plan
from nemo_overlap.graph.pieces import configs_of, has_note, note_of, write_note
from nemo_overlap.graph.read import read_recipe
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import probe
from nemo_overlap.plan.findings import JobError, raise_errors
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plugins.factory_keys import into_the_factory
from nemo_overlap.plugins.perf_env import PerfEnvPlugin, review

_NO_GPU = """\
this machine has no GPU to train on, and no executor was named. {cause}
Either rehearse a small model of the recipe on the CPU:
    nemo-overlap rehearse {name}
or submit it to a cluster, with an executor from your workspace.py:
    nemo llm pretrain --factory {name} -y run.executor=cluster"""


class OverlapContext(RunContext):
    """NeMo-Run's own context runs no plugin in a dry run or without an executor, and exits 0 after a failed job."""

    executor: Any
    factory: Any
    parse_fn: Any
    plugins: list[Any]

    def _execute_task(self, fn: Any, task_args: list[str]) -> None:
        try:
            self.factory, task_args = into_the_factory(self.factory, task_args, fn)
            task = self.parse_fn(fn, task_args)
            exporting = self.to_yaml or self.to_toml or self.to_json
            plugin = None if exporting else self._our_plugin(task)
            if plugin and not self.dryrun:
                self._find_executor(task)
            if plugin and (self.dryrun or (self.executor and not self.direct and not self.repl)):
                self._preview_or_submit(task, plugin)
                return
            self.parse_fn = lambda *_: task  # NeMo-Run's own way, without calling the factory again
            super()._execute_task(fn, task_args)
        except JobError as problem:
            raise RunContextError(f"the job cannot run.\n{problem}") from problem

    def _our_plugin(self, task: Any) -> PerfEnvPlugin | None:
        plugin = next((plugin for plugin in self.plugins if isinstance(plugin, PerfEnvPlugin)), None)
        if plugin is None and has_note(task):
            plugin = PerfEnvPlugin()
            self.plugins.insert(0, plugin)
        if plugin and any(isinstance(other, stock.PerfEnvPlugin) for other in self.plugins):
            print(
                "nemo-overlap: warning [stock-plugin] NeMo's PerfEnvPlugin is left out: ours replaces it.",
                file=sys.stderr,
            )
            self.plugins = [other for other in self.plugins if not isinstance(other, stock.PerfEnvPlugin)]
        return plugin if configs_of(task) else None

    def _find_executor(self, task: Any) -> None:
        """Gives a job without an executor a local one, so that the boot stage can get in front of its process."""
        if self.executor and not self.direct:
            return
        reading = read_recipe(task, Pins())
        if node := Node.of_this_process():  # under `nemo-overlap exec`: this process is one of the ranks
            if reading.job.recipe:
                write_note(task, replace(note_of(task), user_fields=reading.user_fields))
            plan = apply_nodes_plan(task, node, reading.job, reading.request)
            raise_errors([*reading.findings, *plan.findings])
            return
        launcher, ranks = None, 1  # a rehearsal forks its own
        if not reading.job.rehearsal:
            try:
                launcher, ranks = "torchrun", probe().count
            except JobError as problem:
                name = reading.job.recipe or "llama3_70b_perf"
                raise RunContextError(_NO_GPU.format(cause=problem.findings[0].message, name=name)) from None
        if not self.direct and "LOCAL_RANK" not in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) == 1:
            env = {"PYTHONWARNINGS": "ignore"} if reading.job.rehearsal else {}  # all about CUDA
            self.executor = run.LocalExecutor(ntasks_per_node=ranks, launcher=launcher, env_vars=env)

    def _preview_or_submit(self, task: Any, plugin: PerfEnvPlugin) -> None:
        plan = plugin.preview(task, self.executor)
        raise_errors(plan.findings)
        if self.dryrun:  # the factory knew neither the executor's size nor the overrides
            prepare_for_node(task, review(plugin, task, self.executor), plan, digest="")
            run.dryrun_fn(task, executor=self.executor)
        if not plan.job.rehearsal:
            print(plan, flush=True)
        if self.dryrun:
            print(f"Dry run: the job can run. {plan.title}")
        elif self._should_continue(self.skip_confirmation):
            experiment = run.Experiment(
                self.name,
                executor=self.executor,
                enable_goodbye_message=not plan.job.rehearsal,
                skip_status_at_exit=plan.job.rehearsal,
            )
            is_local = isinstance(self.executor, run.LocalExecutor)
            with _cancelled_by_ctrl_c(experiment) if is_local else contextlib.nullcontext(), experiment:
                experiment.add(task, name=self.name, plugins=self.plugins, tail_logs=True)
                experiment.run(detach=self.detach)
            if (state := experiment.jobs[0].state) in (AppState.FAILED, AppState.CANCELLED):
                raise RunContextError(f"the job ended as {state}; its log is above.")


@contextlib.contextmanager
def _cancelled_by_ctrl_c(experiment: Any) -> Iterator[None]:
    """NeMo-Run starts a local job in a session of its own, where it would train on with nobody watching."""

    def cancel(*_: Any) -> None:
        if not any(job.launched for job in experiment.jobs):
            raise KeyboardInterrupt
        print("nemo-overlap: Interrupted. The job is being ended.", file=sys.stderr, flush=True)
        experiment.cancel(experiment.jobs[0].id)

    usual = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
