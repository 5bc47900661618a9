"""How a rank of a preflight trains one of our recipes under Megatron-Bridge."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint
from megatron.bridge.training import train
from megatron.bridge.training.callbacks import Callback
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase, apply_factories

from nemo_overlap.bridge.train import Training
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.preflighting.short_step import STEPS, fewest_micro_batches, micro_batches_for_peak
from nemo_overlap.preflighting.tracing import Tracing

_NEED_THE_CLUSTER = (RunOptions.data_path, RunOptions.tokenizer, RunOptions.wandb_project, RunOptions.dir)


class BridgeRank:
    def findings(self) -> list[Finding]:
        return []

    def train(
        self, steps: bool, tracing: Tracing, folder: Path, report: Callable[[BaseException | None], None]
    ) -> None:
        node = Node.of_this_process()
        plan = node and node.booted_plan()
        assert node and plan
        os.chdir(tempfile.mkdtemp(dir=folder))
        request = replace(node.task.request, pins=node.task.request.pins.without(_NEED_THE_CLUSTER))
        training = Training(replace(node, task=replace(node.task, request=request)), plan)
        config = training.config
        config.dataset.num_workers, config.dataset.persistent_workers = 0, False
        config.checkpoint.load = config.logger.tensorboard_dir = None
        config.checkpoint.save_interval = STEPS
        config.validation.eval_interval, config.validation.eval_iters = STEPS, min(1, config.validation.eval_iters)
        samples = plan.layout.micro_batch_size * plan.layout.dp
        config.validation.eval_global_batch_size = fewest_micro_batches(plan) * samples
        config.train.train_iters, config.scheduler.lr_warmup_iters = STEPS, 0
        config.model.cuda_graph_warmup_steps = STEPS - 1  # so that the last step captures and replays
        dist_checkpointing.save = _check_shards
        vars(torch.distributed.checkpoint).update(save=lambda *_, **__: None)  # FSDP's tensors go this way
        training.run(_Observer(plan, steps, tracing, report))


def _check_shards(state: Any, *_: Any, **__: Any) -> None:
    """Takes a checkpoint's shards as Megatron's writer would, and writes none."""
    apply_factories(state)
    for shard in nested_values(state):
        if isinstance(shard, ShardedBase):
            shard.validate_metadata_integrity()


class _Observer(Callback):
    def __init__(
        self, plan: Plan, steps: bool, tracing: Tracing, report: Callable[[BaseException | None], None]
    ) -> None:
        self._plan, self._steps, self._tracing, self._report = plan, steps, tracing, report

    def on_data_init_start(self, context: Any) -> None:
        trace = self._tracing.so_far
        self._tracing.note_model(dist.get_rank(), context.model)
        if not self._steps:
            self._report(None)
        trace.micro_batches = micro_batches_for_peak(self._plan, trace.stage)
        train.get_num_microbatches = lambda: trace.micro_batches

    def on_train_step_start(self, context: Any) -> None:
        self._tracing.start_step(context.model)

    def on_train_step_end(self, context: Any) -> None:
        self._tracing.end_step()

    def on_eval_end(self, context: Any) -> None:
        self._tracing.so_far.validated = True

    def on_checkpoint_save(self, context: Any) -> None:
        self._tracing.so_far.saved = True

    def on_train_end(self, context: Any) -> None:
        self._report(None)
