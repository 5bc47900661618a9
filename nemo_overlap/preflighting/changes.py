"""All that preflight changes in a job. No setting of the model, the strategy or the optimizer is among it."""

from functools import partial
from typing import Any

import fiddle as fdl
import nemo_run as run
from lightning.pytorch.callbacks import ModelCheckpoint
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest
from megatron.core.dist_checkpointing.strategies.base import AsyncSaveShardedStrategy
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer

from nemo_overlap.emulator.device import beyond_the_emulator
from nemo_overlap.graph.apply import keep_settings
from nemo_overlap.graph.parts import as_list, callbacks_of, require_parts
from nemo_overlap.plan.estimate.activations import chunks_in_flight
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.plan import Plan
from nemo_overlap.preflighting.submit import RUN_FOLDER
from nemo_overlap.training.fields import class_of, get, has, is_a, passed
from nemo_overlap.training.starting_point import StartingPoint

STEPS = 2  # Adam's state appears at the end of the first
_GPT2_TOKENS = 50257  # the tokenizer of NeMo's data modules, where they are given none


def edit_recipe(recipe: Any, plan: Plan) -> None:
    _use_synthetic_tokens(recipe, plan)
    _start_afresh(recipe)
    _stay_in_the_working_folder(recipe)
    _validate_and_save_after_the_steps(recipe)


def fewest_micro_batches(plan: Plan) -> int:
    """The shortest step that Megatron allows. Its drain of deferred gradients fails with one micro-batch."""
    return max(_group_size(plan), 2 if plan.settings["defer_embedding_wgrad_compute"] else 1)


def _group_size(plan: Plan) -> int:
    """The interleaved schedule runs micro-batches in groups of this size."""
    layout = plan.layout
    return (plan.job.knobs.microbatch_group_size_per_vp_stage or layout.pp) if layout.interleaved else 1


def micro_batches_for_peak(plan: Plan, stage: int) -> int:
    """The shortest step in which this stage holds as much as it does in the job's."""
    job, layout, group = plan.job, plan.layout, _group_size(plan)
    whole = layout.micro_batches(job)
    in_flight = chunks_in_flight(job, whole, layout.pp, layout.vp, stage)
    needed = in_flight // layout.vp + 1  # one more, so that a forward pass follows a backward pass
    deferred = overlaps_in_force(job, layout, plan.settings, plan.context).deferred_micro_batches
    if deferred and stage == layout.pp - 1:
        needed = deferred + 1 + (group if layout.interleaved else 0)  # the last group runs with fewer in flight
    return min(whole, -(-needed // group) * group)


def _use_synthetic_tokens(recipe: Any, plan: Plan) -> None:
    parts, job = require_parts(recipe), plan.job
    data = parts.data
    if not is_a(recipe.model, llm.GPTModel):
        if "Mock" not in class_of(data).__name__:
            beyond_the_emulator(f"synthetic data for a {class_of(recipe.model).__name__}; give it NeMo's mock data")
        data.num_workers = 0
        return
    tokenizer = get(data, "tokenizer") or get(recipe.model, "tokenizer")
    # Only where the tokenizer's size decides the model's is the real one needed. Ours adds one token.
    if get(parts.config, "vocab_size") or tokenizer is None:
        tokenizer = run.Config(NullTokenizer, vocab_size=get(parts.config, "vocab_size", _GPT2_TOKENS) - 1)
    recipe.data = run.Config(
        llm.MockDataModule,
        tokenizer=tokenizer,
        seq_length=job.seq_length,
        micro_batch_size=plan.layout.micro_batch_size,
        global_batch_size=job.global_batch_size,
        num_val_samples=10 * job.global_batch_size,
        num_workers=0,
    )
    if get(recipe, "tokenizer") == "model":  # in fine-tuning it comes with the checkpoint, which is not restored
        recipe.model.tokenizer = tokenizer
    if job.ragged_batches:  # these tokens are not, and the callback must not take that as a chance
        keep_settings(recipe, {"tp_comm_overlap": plan.settings["tp_comm_overlap"]})


def _start_afresh(recipe: Any) -> None:
    if has(recipe, "resume"):
        recipe.resume = None
    trainer = recipe.trainer
    if get(trainer.strategy, "restore_config"):
        trainer.strategy.restore_config = None
    trainer.callbacks = [each for each in as_list(get(trainer, "callbacks")) if not is_a(each, StartingPoint)]


def _stay_in_the_working_folder(recipe: Any) -> None:
    log = get(recipe, "log")
    loggers = [get(log, "tensorboard"), get(log, "wandb"), *get(log, "extra_loggers", ())]
    places = [(log, "log_dir"), (log, "explicit_log_dir"), (recipe.trainer, "default_root_dir")]
    places += [(saver, "dirpath") for saver in _savers(recipe)]
    places += [(logger, "save_dir") for logger in (*loggers, *as_list(get(recipe.trainer, "logger")))]
    for node, name in places:
        if passed(node).get(name):
            setattr(node, name, RUN_FOLDER)
    if get(log, "name"):
        log.name = log.name.replace("/", "_")  # as a path, it could lead out of the folder


def _validate_and_save_after_the_steps(recipe: Any) -> None:
    trainer = recipe.trainer
    if 0 < get(trainer, "max_steps", -1) < STEPS:
        trainer.max_steps = STEPS
    trainer.val_check_interval = STEPS
    for saver in _savers(recipe):
        fdl.assign(saver, every_n_train_steps=STEPS, train_time_interval=None, every_n_epochs=None)


def _savers(recipe: Any) -> list[Any]:
    return [*as_list(get(get(recipe, "log"), "ckpt")), *callbacks_of(recipe, ModelCheckpoint)]


class _CheckOnly(AsyncSaveShardedStrategy):
    """Takes a checkpoint's shards as Megatron's writer would, and writes none."""

    can_handle_sharded_objects = True

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> Any:
        for shard in nested_values(sharded_state_dict):
            shard.validate_metadata_integrity()
        return AsyncRequest(None, (), [])


def write_no_tensors() -> None:
    def save(real_save: Any, *args: Any, **kwargs: Any) -> Any:
        # Whether the shards cover each tensor takes the other ranks' answers.
        ours = {"sharded_strategy": _CheckOnly("torch_dist", 1), "validate_access_integrity": False}
        return real_save(*args, **kwargs | ours)

    dist_checkpointing.save = partial(save, dist_checkpointing.save)
