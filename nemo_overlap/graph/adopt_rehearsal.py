"""Turns a recipe that is not ours into a rehearsal."""

from dataclasses import replace
from typing import Any

import nemo_run as run
from nemo.collections.llm.recipes.log.default import default_log, default_resume

from nemo_overlap.graph import parts
from nemo_overlap.graph.adopt_keys import write_keys
from nemo_overlap.graph.adopt_layout import write_layout_keys
from nemo_overlap.graph.checkpoints import set_checkpoints
from nemo_overlap.graph.pieces import callbacks_of
from nemo_overlap.graph.rehearsal_model import shrink
from nemo_overlap.mcore.access import class_of, explicit_arguments, get, has
from nemo_overlap.plan.from_keys import REHEARSAL_LR, rehearsal_of
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import make_layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.schedule import schedule_pins
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.seeding import Seeded

_OF_THE_SIZE: tuple[Setting[Any], ...] = (
    *(Job.num_nodes, Job.gpus_per_node, Job.global_batch_size, Job.seq_length),
    *(Job.precision, Job.grad_reduce_in_fp32),
)
# NeMo's callbacks for DeepEP, profiling and the like call a GPU's libraries.
_RUN_ON_A_CPU = ("TimingCallback", "GarbageCollectionCallback", "MegatronTokenDropCallback")


def rehearse(graph: Any, job: Job, keys: Pins) -> None:
    """A rehearsal reads and writes only what its keys name, and never the real run's data, weights or folder."""
    options = keys.laid_over(RunOptions())
    job, request = rehearsal_of(replace(job, synthetic_data=options.data_path is None), keys)
    _leave_the_real_run(graph, job, options)

    steps = schedule_pins(replace(job, recipe_lr=REHEARSAL_LR), Request(keys))
    short = steps.only([Schedule.max_steps, Schedule.warmup_steps, Schedule.validate_every])
    short |= Pins() if job.full_size else steps.only([Schedule.lr])
    write_keys(graph, job, Pins.from_record(job, AS_IN_THE_RECIPE).only(_OF_THE_SIZE) | short | keys)
    write_layout_keys(graph, job, Pins.from_record(make_layout(job, request.layout), AS_IN_THE_RECIPE))
    if not callbacks_of(graph, Seeded):
        graph.trainer.callbacks.append(run.Config(Seeded, seed=options.seed))
    shrink(graph, job, options, keys)


def _leave_the_real_run(graph: Any, job: Job, options: RunOptions) -> None:
    graph.data = parts.data_module(job, replace(options, data_path=None), parts.tokenizer_for(job, None))
    if has(graph, "tokenizer") and get(graph, "tokenizer"):  # fine-tuning takes the checkpoint's
        graph.tokenizer = "data"
    graph.log, graph.resume = (
        default_log(name=f"{get(get(graph, 'log'), 'name', 'default')}_rehearsal"),
        default_resume(),
    )
    set_checkpoints(graph, replace(job, saves=False), replace(options, restore_from=None))
    if get(graph.trainer.strategy, "restore_config"):
        graph.trainer.strategy.restore_config = None
    graph.trainer.callbacks = [each for each in graph.trainer.callbacks if _runs_on_a_cpu(class_of(each))]
    for callback in callbacks_of(graph, CommOverlapCallback):  # a table is for the real model's shape
        if OverlapSettings.tp_comm_overlap_cfg.name in explicit_arguments(callback) and not job.full_size:
            del callback.tp_comm_overlap_cfg
    graph.trainer.limit_test_batches = 0


def _runs_on_a_cpu(callback: type) -> bool:
    return not callback.__module__.startswith("nemo.") or callback.__name__ in _RUN_ON_A_CPU
