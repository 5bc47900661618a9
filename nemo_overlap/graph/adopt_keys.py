"""Writes our keys into a recipe that is not ours. What no key names stays as the recipe has it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import fiddle as fdl
import nemo_run as run
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.llm.recipes.log.default import default_log, default_resume
from nemo.lightning.pytorch.callbacks import PreemptionCallback

from nemo_overlap.graph import parts
from nemo_overlap.graph.checkpoints import set_checkpoints
from nemo_overlap.graph.pieces import adapters_of, as_list, callbacks_of, require_configs
from nemo_overlap.mcore.access import class_of, get, has, is_a
from nemo_overlap.plan.estimate.checkpoint import save_lead_s
from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.schedule import schedule_pins
from nemo_overlap.plan.rules.starting_point import starting_point_errors
from nemo_overlap.training.layer_spec import builds_layers_alike
from nemo_overlap.training.profiling import Profile
from nemo_overlap.training.requeue import SaveBeforeStop
from nemo_overlap.training.run_status import RunStatus
from nemo_overlap.training.schedule_fields import read_schedule, write_schedule
from nemo_overlap.training.seeding import Seeded
from nemo_overlap.training.starting_point import StartingPoint
from nemo_overlap.training.synthetic_data import ResumableMockData
from nemo_overlap.training.timeouts import Timeouts

_OF_CHECKPOINTS: tuple[Setting[Any], ...] = (
    *(RunOptions.save_every, RunOptions.keep_last, RunOptions.keep_every),
    *(RunOptions.resume_step, RunOptions.save_lead_s),
)
_OF_THE_SCHEDULER: tuple[Setting[Any], ...] = (Schedule.min_lr, Schedule.warmup_steps, Schedule.lr_schedule)
_LENGTH: tuple[Setting[Any], ...] = (Schedule.tokens, Schedule.max_steps)


def senseless_keys(graph: Any, job: Job, keys: Pins) -> Iterator[Finding]:
    """Refuses the keys that this recipe has no place for. `job` has the keys laid over it."""
    configs = require_configs(graph)
    is_gpt, pretrains = (
        is_a(graph.model, llm.GPTModel),
        is_a(configs.data, llm.MockDataModule, llm.PreTrainingDataModule),
    )
    refusals: list[tuple[Any, Pins, str]] = [
        (not (is_gpt and pretrains), keys.only([RunOptions.data_path]),
         f"is for pre-training a GPT-style model, and the data is a {class_of(configs.data).__name__}. Set its fields"),
        (not (keys[RunOptions.tokenizer] or get(configs.data, "tokenizer")), keys.only([RunOptions.data_path]),
         "needs the tokenizer that made it. Add the key tokenizer"),
        (get(configs.data, "packed_sequence_specs"), keys.only([Job.seq_length]),
         "would not match the packed sequences. Give the length to the recipe's own factory"),
        (adapters_of(graph), keys.only(_OF_CHECKPOINTS),
         "is for whole checkpoints, and NeMo saves adapters in its own way. Set the fields of log.ckpt"),
        (Schedule.lr_schedule in read_schedule(configs), keys.only(_OF_THE_SCHEDULER),
         f"is for NeMo's cosine scheduler, and this is a {class_of(configs.scheduler).__name__}. Set its fields"),
        (not job.model.experts and keys[RunOptions.token_dropping], keys.only([RunOptions.token_dropping]),
         "needs experts, and the model has none. Drop it"),
        (not (is_gpt and job.model.is_standard_transformer) and job.rehearsal, keys.only([Job.rehearsal, Job.emulated]),
         "is for GPT-style transformers. Try this model with nemo_overlap.preflight"),
        (job.without_gpu and not builds_layers_alike(configs.config), keys.only([Job.rehearsal]),
         "alone trains Megatron's plain layers, and this model has a layer spec of its own. Add emulate=True"),
        (job.without_gpu and adapters_of(graph), keys.only([Job.rehearsal]),
         "alone has no Transformer Engine, which NeMo's adapters need. Add emulate=True"),
    ]  # fmt: skip
    for applies, asked, why in refusals:
        if applies and asked:
            yield error("setting-has-no-target", f"{asked} {why}.")
    yield from starting_point_errors(keys[RunOptions.restore_from])


def write_keys(graph: Any, job: Job, keys: Pins) -> None:
    """Writes all but the layout and the overlap. `job` has the keys laid over it."""
    options = keys.laid_over(RunOptions())
    _write_sizes_and_data(graph, job, keys)
    _write_precision(graph, job, keys)
    _write_schedule(graph, job, keys)
    parts.set_model_options(graph.model.config, job, options)
    if RunOptions.token_dropping in keys and not options.token_dropping:
        fdl.assign(graph.model.config, moe_expert_capacity_factor=None, moe_pad_expert_input_to_capacity=False)
    if RunOptions.sharp in keys:
        graph.trainer.strategy.use_sharp = options.sharp
    _write_folder(graph, job, keys)
    _write_checkpoints(graph, job, keys)
    if keys.only([RunOptions.seed, Job.deterministic]):
        _set_callback(graph, run.Config(Seeded, seed=options.seed, deterministic=job.deterministic))
    if keys.only([Job.startup_timeout_s, RunOptions.step_timeout_s]):
        _set_callback(graph, run.Config(Timeouts, startup_s=job.startup_timeout_s, step_s=options.step_timeout_s))
    if options.profile_steps:
        _set_callback(graph, run.Config(Profile, steps=options.profile_steps, ranks=options.profile_ranks))


def _write_sizes_and_data(graph: Any, job: Job, keys: Pins) -> None:
    options, data = keys.laid_over(RunOptions()), graph.data
    if options.tokenizer:
        data.tokenizer = parts.tokenizer_for(job, options.tokenizer)
        if get(graph, "tokenizer") == "model":  # NeMo would put the checkpoint's in its place
            graph.tokenizer = "data"
    if options.data_path:
        graph.data = parts.data_module(job, options, data.tokenizer)
        fdl.assign(graph.data, **{name: get(data, name) for name in ("global_batch_size", "micro_batch_size")})
    if RunOptions.seed in keys and has(graph.data, "seed"):
        graph.data.seed = options.seed
    configs = require_configs(graph)
    for setting in (Job.num_nodes, Job.gpus_per_node, Job.global_batch_size):
        if setting in keys:
            [target] = setting.targets
            setattr(configs.piece(target), target.field, setting.of(job))
    if Job.seq_length in keys:
        graph.data.seq_length = configs.config.seq_length = job.seq_length


def _write_precision(graph: Any, job: Job, keys: Pins) -> None:
    configs, trainer = require_configs(graph), graph.trainer
    if Job.precision in keys:
        others = [each for each in as_list(get(trainer, "plugins")) if each is not configs.precision]
        trainer.plugins = [parts.precision_plugin(job), *others] if others else parts.precision_plugin(job)
        halves = {"bf16": job.precision not in ("fp16", "fp32"), "fp16": job.precision == "fp16"}
        fdl.assign(configs.optimizer, **{name: on for name, on in halves.items() if has(configs.optimizer, name)})
    if keys.only([Job.precision, Job.grad_reduce_in_fp32]):
        for piece in (configs.ddp, require_configs(graph).precision):
            if has(piece, Job.grad_reduce_in_fp32.name):
                piece.grad_reduce_in_fp32 = job.grad_reduce_in_fp32


def _write_schedule(graph: Any, job: Job, keys: Pins) -> None:
    """As in our recipes, a new peak rate brings its minimum along, and a new length its warm-up."""
    asked, configs = keys.only(settings_of(Schedule)), require_configs(graph)
    if not asked:
        return
    kept = read_schedule(configs)
    if Schedule.lr_schedule not in kept and keys.only([Schedule.lr, Schedule.lr_schedule]):
        kept = kept.without([Schedule.min_lr])
    if keys.only(_LENGTH):
        kept = kept.without(_LENGTH)
        planned = schedule_pins(replace(job, recipe_lr=1), Request(asked))
        if (kept[Schedule.warmup_steps] or 0) >= (planned[Schedule.max_steps] or 0):
            kept = kept.without([Schedule.warmup_steps])
    schedule = schedule_pins(replace(job, recipe_lr=1), Request(kept | asked)).laid_over(Schedule())
    write_schedule(schedule if Schedule.validate_every in asked else replace(schedule, validate_every=None), configs)
    trainer = configs.trainer
    if is_a(configs.data, llm.MockDataModule) and schedule.max_steps and has(configs.data, "num_train_samples"):
        needed = schedule.max_steps * job.global_batch_size
        configs.data.num_train_samples = max(needed, get(configs.data, "num_train_samples"))
    if isinstance(get(trainer, "val_check_interval"), int) and schedule.max_steps:  # Lightning refuses a longer one
        trainer.val_check_interval = min(trainer.val_check_interval, schedule.max_steps)


def _write_folder(graph: Any, job: Job, keys: Pins) -> None:
    options = keys.laid_over(RunOptions())
    if not keys.only([RunOptions.name, RunOptions.dir, RunOptions.wandb_project, *_OF_CHECKPOINTS]):
        return
    log = graph.log = get(graph, "log") or default_log()
    if options.name:
        log.name = options.name
    if options.dir:
        log.log_dir = options.dir
    if options.wandb_project:
        name = get(log, "name", "default")
        saving = replace(job, saves=bool(get(log, "ckpt")), run_dir=f"{get(log, 'log_dir')}/{name}")
        log.wandb = parts.wandb_logger_for(saving, options.wandb_project, name)


def _write_checkpoints(graph: Any, job: Job, keys: Pins) -> None:
    options = keys.laid_over(RunOptions())
    if options.restore_from or keys.only(_OF_CHECKPOINTS):
        graph.resume = get(graph, "resume") or default_resume()
    if options.restore_from:
        graph.resume.restore_config = run.Config(nl.RestoreConfig, path=options.restore_from)
        if get(graph, "tokenizer") != "model":  # else the checkpoint's own is taken
            _set_callback(graph, run.Config(StartingPoint, path=options.restore_from))
    if not keys.only(_OF_CHECKPOINTS):
        return
    if class_of(graph.data) is llm.MockDataModule:
        fdl.update_callable(graph.data, ResumableMockData)
    graph.log.ckpt = default_log().ckpt
    graph.trainer.enable_checkpointing = True
    fdl.assign(graph.resume, resume_if_exists=True, resume_ignore_no_checkpoint=True)
    set_checkpoints(graph, replace(job, saves=True), options)
    lead_s = save_lead_s(job) if options.save_lead_s is None else options.save_lead_s
    _set_callback(graph, run.Config(SaveBeforeStop, lead_s=lead_s), PreemptionCallback)
    _set_callback(graph, run.Config(RunStatus))


def _set_callback(graph: Any, callback: Any, *also_replaced: type) -> None:
    replaced = [each for kind in (class_of(callback), *also_replaced) for each in callbacks_of(graph, kind)]
    graph.trainer.callbacks = [*(each for each in graph.trainer.callbacks if each not in replaced), callback]
