"""Trains one of our recipes with Bridge's `pretrain`, in a process that has booted."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from nemo_overlap.bridge.callback import OverlapCallback, warn
from nemo_overlap.bridge.data_helpers import use_prebuilt_helpers
from nemo_overlap.bridge.job import launched_rank
from nemo_overlap.bridge.recipe_config import blend_of, config_for, run_folder
from nemo_overlap.bridge.resuming import data_order_findings, prepare_to_resume
from nemo_overlap.bridge.saving import SaveInTime, hide_clean_stops, put_in_order, rename_before_deleting
from nemo_overlap.mcore import record
from nemo_overlap.mcore.shielding import shield_children, shielded_queue
from nemo_overlap.node import lock
from nemo_overlap.node.checkpoints import FOLDER
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.run_record import read_record
from nemo_overlap.plan.estimate.checkpoint import save_lead_s
from nemo_overlap.plan.findings import print_findings, raise_errors, warning
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.run_files import DUMPS_FOLDER, REQUEUE_MARKER_VARIABLE


class Training:
    """A job on its node. `config` may be changed until `run`."""

    def __init__(self, node: Node, plan: Plan) -> None:
        self.plan, self._node, self._keys = plan, node, _keys_in_force(node)
        self._options = self._keys.laid_over(RunOptions())
        self._folder = run_folder(plan.job, self._options)
        self.config = config_for(plan, self._options)
        if plan.job.rehearsal:
            from nemo_overlap.bridge import on_cpu  # a GPU run never loads the CPU stand-in

            on_cpu.shrink(self.config, self._options)

    def run(self, *others: Any) -> None:
        """`others` are further callbacks."""
        job, resumed = self.plan.job, self._node.resume_state
        if resumed and resumed.progress.step >= (self.plan.schedule.max_steps or 0):
            print(f"nemo-overlap: The run has finished, at step {resumed.progress.step:,}. To go on, raise max_steps.")
            return
        self._compare_with_record()
        if resumed and not launched_rank():
            print_findings(data_order_findings(self.plan, resumed))
        if job.saves and self._options.wandb_project:  # Bridge has no field for them
            os.environ.setdefault("WANDB_RUN_ID", record.wandb_id(job))
            os.environ.setdefault("WANDB_RESUME", "allow")
        if job.rehearsal and launched_rank() is None:
            from nemo_overlap.rehearsal.forking import run_forked

            with tempfile.TemporaryDirectory() as folder:
                run_forked([partial(self._as_fork, rank, Path(folder), others) for rank in range(job.gpus)])
        else:
            self._as_rank(launched_rank() or 0, None, others)

    def _compare_with_record(self) -> None:
        if not (self._node.resume_state and (earlier := read_record(self._folder))):
            return
        job, before, blend = self.plan.job, earlier["mathematics"], blend_of(self._options)
        raise_errors(
            record.another_model(record.changes_between(earlier["model"], record.model_of(job, job.model.vocab)))
        )
        if (
            before[RunOptions.data_path.name] == self._options.data_path
            and before["blend"] != blend
            and not launched_rank()
        ):
            message = f"The run had the data {before['blend']!s:.300}, and continues with {blend!s:.300}."
            warn(warning("mathematics-changed", message))

    def _as_fork(self, rank: int, folder: Path, others: Sequence[Any]) -> None:
        from nemo_overlap.rehearsal.forking import become_rank

        become_rank(rank)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.plan.job.gpus))
        self._as_rank(rank, dist.FileStore(str(folder / "store"), self.plan.job.gpus), others)  # a file opens no port

    def _as_rank(self, rank: int, store: Any, others: Sequence[Any]) -> None:
        job = self.plan.job
        ours = OverlapCallback(self.plan, self._keys, self._node.probe, self._folder, blend_of(self._options))
        callbacks: list[Any] = [ours]
        with contextlib.ExitStack() as stack:
            held = lock.acquire(self._folder) if job.saves and rank == 0 else None
            if held:
                stack.callback(held.release)
                print_findings(put_in_order(self._folder / FOLDER))
            if resumed := self._node.resume_state:
                callbacks += prepare_to_resume(self.plan, resumed)
            if job.saves:
                shield_children(True)
                _shield_the_writers_queue()
                hide_clean_stops()
                rename_before_deleting()
                lead_s = self._options.save_lead_s
                callbacks.append(SaveInTime(save_lead_s(job) if lead_s is None else lead_s, held))
            if job.rehearsal:
                from nemo_overlap.bridge import on_cpu

                on_cpu.become_cpu_rank(job.startup_timeout_s, store)
                callbacks.append(on_cpu.Progress(ours))
            if rank == 0:
                ours.status.begin(self._folder, job.saves)
                with contextlib.suppress(OSError):  # training matters more than its evidence
                    (self._folder / DUMPS_FOLDER).mkdir(exist_ok=True)  # NCCL does not make it
            self._pretrain(rank, ours, [*callbacks, *others])
        if job.rehearsal:
            dist.barrier()  # a rank that leaves early breaks the others' last exchanges
            dist.destroy_process_group()

    def _pretrain(self, rank: int, ours: OverlapCallback, callbacks: list[Any]) -> None:
        use_prebuilt_helpers()
        try:
            pretrain(self.config, forward_step, callbacks=callbacks)
        except BaseException as problem:
            if not isinstance(problem, SystemExit) or problem.code:  # Bridge exits with 0 when it has saved and stops
                ours.status.fail(problem, rank, ours.step)
                raise
        cut_short = ours.step < self.config.train.train_iters
        ours.status.end(cut_short)
        if cut_short and rank == 0 and (marker := os.environ.get(REQUEUE_MARKER_VARIABLE)):
            Path(marker).touch()


def _shield_the_writers_queue() -> None:
    try:
        from megatron.core.dist_checkpointing.strategies import filesystem_async
    except ImportError:  # Megatron 0.21 saves with torch's writer, which has no such queue
        return
    filesystem_async._results_queue = shielded_queue()


def _keys_in_force(node: Node) -> Pins:
    """Returns the user's keys, and those that a resumed run takes from its record."""
    request, resumed = node.task.request, node.resume_state
    return resumed.mathematics_for(request) | resumed.retention_for(request) | request.pins if resumed else request.pins
