"""The callback that a Bridge job needs: the repair of deferred gradients, the throughput, the record and the status."""

import contextlib
import math
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback

from nemo_overlap.mcore import gradient_sync, record
from nemo_overlap.mcore.ranks import gather, split_tp_group
from nemo_overlap.mcore.status_keeper import StatusKeeper
from nemo_overlap.mcore.step_times import StepTimes
from nemo_overlap.mcore.tracer import Tracer
from nemo_overlap.node.agreement import Vote, require_agreement
from nemo_overlap.node.probe import Probe, node_name
from nemo_overlap.node.run_record import Record, read_record
from nemo_overlap.plan.findings import Finding, JobError, error, print_findings
from nemo_overlap.plan.keys import MATHEMATICS
from nemo_overlap.plan.records.hardware import CPU, GPUS
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions

_WARMUP_STEPS, _COMPARE_EVERY = 3, 100


def warn(finding: Finding) -> None:
    print_findings([finding])


class OverlapCallback(Callback):
    """Bridge calls it only once the process groups and the model exist, so the plan must already be in the config.

    Attributes:
        plan: the values in force, and the reasons for them.
        status: keeps `nemo-overlap status` informed, once somebody has begun an attempt on it.
    """

    def __init__(self, plan: Plan, keys: Pins, probe: Probe | None, folder: Path | None, blend: Any = None) -> None:
        self.plan, self.status, self.step = plan, StatusKeeper(warn), 0
        self.loss: float | None = None
        self._keys, self._probe, self._folder, self._blend = keys, probe, folder, blend
        gpu = probe.gpu if probe else GPUS.get(plan.gpu, CPU)
        self._times = StepTimes(plan.job, gpu, plan.predicted.step, warn)
        steps = keys[RunOptions.profile_steps]
        self._tracer = Tracer(steps, keys[RunOptions.profile_ranks], warn) if steps else None
        self._steps_seen, self._began, self._record_is_due = 0, math.nan, False

    def on_train_start(self, context: Any) -> None:
        plan, rank, ranks = self.plan, dist.get_rank(), dist.get_world_size()
        self.step, last = context.state.train_state.step, context.state.cfg.train.train_iters
        self._require_one_plan()
        if plan.overlap.overlap_grad_reduce and plan.overlap.defer_embedding_wgrad_compute:
            gradient_sync.hold_deferred_bucket(context.model[-1])
        self.status.meet()
        self.status.train_from(self.step, last)
        if self._tracer and self._folder:
            self._tracer.begin(self._folder, rank, ranks, self.step + 1, last)
        self._record_is_due = rank == 0
        if rank == 0:
            print(f"nemo-overlap: {plan}", flush=True)
        if not self.step:  # a job that fails to resume must leave the run's record as it was
            self._save_record()

    def on_train_step_start(self, context: Any) -> None:
        if math.isnan(self._began):
            self._began = perf_counter()
        self.status.start_step()
        if self._tracer:
            self._tracer.start_step(self.step + 1)

    def on_train_step_end(self, context: Any) -> None:
        self._save_record()
        self.step = context.state.train_state.step + 1  # Bridge counts it only afterwards
        self.loss, now = _from_the_last_stage(context.loss_dict), perf_counter()
        seconds, self._began, self._steps_seen = now - self._began, now, self._steps_seen + 1
        if self._steps_seen > _WARMUP_STEPS and not (self._tracer and self._tracer.slows(self.step)):
            self._times.add(seconds, self.plan.job.global_batch_size)
        if self._tracer:
            self._tracer.end_step(self.step)
        self.status.end_step(self.step, self.loss, self._times)
        if self.step % context.state.cfg.logger.log_interval == 0:
            self._log(context.state, self._times.since_last_logged())
        if self.step % _COMPARE_EVERY == 0:
            self._compare_ranks(context.state)

    def on_eval_end(self, context: Any) -> None:
        self._began = math.nan

    def on_checkpoint_save(self, context: Any) -> None:
        """A job that stops early ends right after this, with no further hook."""
        self.status.note_save(self.step)
        self._compare_ranks(context.state)
        self._began = math.nan

    def on_train_end(self, context: Any) -> None:
        if self._tracer:
            self._tracer.save(self.step)
        outcome = self._compare_ranks(context.state)
        if dist.get_rank() == 0:
            self._times.print_summary(outcome, _WARMUP_STEPS)

    def _require_one_plan(self) -> None:
        plan, fabric = self.plan, self._probe.fabric if self._probe else "none needed"
        votes, places = zip(*gather((Vote.of(plan), (node_name(), fabric))), strict=True)
        require_agreement(votes)
        if len(votes) != plan.job.gpus:
            message = f"The plan is for {plan.job.gpus} GPUs, and {len(votes)} ranks have started."
            raise JobError(error("executor-size", f"{message} Drop num_nodes and num_gpus_per_node, or correct them."))
        if plan.overlap.tp_comm_overlap and (nodes := split_tp_group(list(places), plan.layout.tp)):
            message = f"A TP group spans {nodes}, which share no NVLink fabric."
            raise JobError(
                error("tp-overlap-beyond-nvlink", f"{message} Use Slurm's --segment, or tp_comm_overlap=False.")
            )

    def _compare_ranks(self, state: Any) -> dict[str, Any]:
        where = dist.get_rank(), dist.get_world_size(), torch.cuda.current_device()
        outcome, lately = self._times.compare_ranks(self.step, *where)
        self._log(state, lately)
        if outcome and self._folder and dist.get_rank() == 0:
            self._times.write(outcome, self._folder)
        return outcome

    def _log(self, state: Any, values: dict[str, float]) -> None:
        named = {f"overlap/{name}": value for name, value in values.items()}
        if writer := state.tensorboard_logger:
            for name, value in named.items():
                writer.add_scalar(name, value, self.step)
        if named and (wandb := state.wandb_logger):
            wandb.log(named, self.step)

    def _save_record(self) -> None:
        if not (self._record_is_due and self._folder):
            return
        self._record_is_due = False
        plan, keys = self.plan, self._keys
        planned = (keys | plan.pins()).without_none()
        own: Record = record.record_of(plan, self._probe) | {
            "mathematics": {each.name: planned.get(each) for each in MATHEMATICS} | {"blend": self._blend},
            "model": record.model_of(plan.job, plan.job.model.vocab),
            "hf_config": plan.job.hf_config,
            "retention": keys.only([RunOptions.keep_last]).by_name,
        }
        earlier = read_record(self._folder) if self.step else None
        with contextlib.suppress(OSError):  # saving it will say why
            self._folder.mkdir(parents=True, exist_ok=True)
        record.save(own | {"history": record.history_of(own, earlier, {}, self.step, plan.job)}, self._folder, warn)


def _from_the_last_stage(losses: dict[str, Any] | None) -> float | None:
    """Bridge has the loss only there, and the first rank writes the status."""
    own = (losses or {}).get("lm loss")
    loss = torch.zeros(2, device=torch.cuda.current_device())
    if own is not None:
        loss[0], loss[1] = 1, own.detach()
    dist.broadcast(loss, dist.get_world_size() - 1)
    is_known, value = loss.tolist()
    return float(value) if is_known else None
