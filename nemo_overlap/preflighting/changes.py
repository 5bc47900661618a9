"""All that preflight changes in a job. No setting of the model, the strategy or the optimizer is among it."""

import tempfile
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
import nemo_run as run
from lightning.pytorch.callbacks import ModelCheckpoint
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.lightning.io import IOMixin

from nemo_overlap.emulator.device import beyond_the_emulator
from nemo_overlap.graph.apply import hand_to_callback
from nemo_overlap.graph.pieces import as_list, callbacks_of, require_configs
from nemo_overlap.mcore.access import class_of, explicit_arguments, get, has, is_a
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting.order import RUN_FOLDER
from nemo_overlap.preflighting.short_step import STEPS
from nemo_overlap.training.starting_point import StartingPoint

_GPT2_TOKENS = 50257  # the tokenizer of NeMo's data modules, where they are given none


class SyntheticTokenizer(NullTokenizer, IOMixin):
    """NeMo records its arguments, as a real tokenizer's, and so hands it to every chunk of an interleaved model."""


def unchecked(graph: Any) -> Iterator[str]:
    """Yields each way in which synthetic tokens make this another job, so that a run proves nothing about it."""
    configs = require_configs(graph)
    has_tokenizer = get(configs.data, "tokenizer") or get(graph.model, "tokenizer")
    if get(graph, "tokenizer") == "model" and not (has_tokenizer or get(configs.config, "vocab_size")):
        yield (
            "The vocabulary comes with the checkpoint, which preflight does not open, so it ran with GPT-2's "
            f"{_GPT2_TOKENS} tokens and the peak may be far too low. Set model.config.vocab_size."
        )
    if get(configs.data, "packed_sequence_specs"):
        yield "The emulated GPU lacks packed sequences, so the job ran on samples of the packed length."


def edit_recipe(graph: Any, plan: Plan) -> None:
    _use_synthetic_tokens(graph, plan)
    _start_afresh(graph)
    _stay_in_the_working_folder(graph)
    _validate_and_save_after_the_steps(graph)


def _use_synthetic_tokens(graph: Any, plan: Plan) -> None:
    configs, job = require_configs(graph), plan.job
    data = configs.data
    if not is_a(graph.model, llm.GPTModel) or is_a(graph.model, llm.LlamaEmbeddingModel, llm.ReRankerModel):
        if "Mock" not in class_of(data).__name__:
            beyond_the_emulator(f"synthetic data for a {class_of(graph.model).__name__}; give it NeMo's mock data")
        data.num_workers = 0
        return
    tokenizer = get(data, "tokenizer") or get(graph.model, "tokenizer")
    # Only where the tokenizer's size decides the model's is the real one needed. Ours adds one token.
    if get(configs.config, "vocab_size") or tokenizer is None:
        tokenizer = run.Config(SyntheticTokenizer, vocab_size=get(configs.config, "vocab_size", _GPT2_TOKENS) - 1)
    graph.data = run.Config(
        llm.MockDataModule,
        tokenizer=tokenizer,
        seq_length=job.seq_length,
        micro_batch_size=plan.layout.micro_batch_size,
        global_batch_size=job.global_batch_size,
        rampup_batch_size=job.config.rampup_batch_size,
        num_val_samples=10 * job.global_batch_size,
        num_workers=0,
    )
    if get(graph, "tokenizer") == "model":  # in fine-tuning it comes with the checkpoint, which is not restored
        graph.model.tokenizer = tokenizer
    if job.ragged_batches:  # these tokens are not, and the callback must not take that as a chance
        hand_to_callback(graph, plan.pins().only([OverlapSettings.tp_comm_overlap]))


def _start_afresh(graph: Any) -> None:
    if has(graph, "resume"):
        graph.resume = None
    trainer = graph.trainer
    if get(trainer.strategy, "restore_config"):
        trainer.strategy.restore_config = None
    trainer.callbacks = [each for each in as_list(get(trainer, "callbacks")) if not is_a(each, StartingPoint)]


def _stay_in_the_working_folder(graph: Any) -> None:
    log = get(graph, "log")
    loggers = [get(log, "tensorboard"), get(log, "wandb"), *get(log, "extra_loggers", ())]
    places = [(log, "log_dir"), (log, "explicit_log_dir"), (graph.trainer, "default_root_dir")]
    places += [(saver, "dirpath") for saver in _savers(graph)]
    places += [(logger, "save_dir") for logger in (*loggers, *as_list(get(graph.trainer, "logger")))]
    for callback in as_list(get(graph.trainer, "callbacks")):
        if class_of(callback).__module__.startswith("nemo."):  # its profilers
            for name in explicit_arguments(callback).keys() & {"trace_dir", "dir"}:
                setattr(callback, name, tempfile.mkdtemp(dir="."))
    for node, name in places:
        if explicit_arguments(node).get(name):
            setattr(node, name, RUN_FOLDER)
    if get(log, "name"):
        log.name = log.name.replace("/", "_")  # as a path, it could lead out of the folder


def _validate_and_save_after_the_steps(graph: Any) -> None:
    trainer = graph.trainer
    if 0 < get(trainer, "max_steps", -1) < STEPS:
        trainer.max_steps = STEPS
    interval, epoch = get(trainer, "val_check_interval"), get(trainer, "limit_train_batches")
    if not isinstance(epoch, int):
        trainer.val_check_interval = STEPS
    elif not isinstance(interval, int) or interval <= epoch:  # a longer one stays, for Lightning to judge
        trainer.val_check_interval = min(STEPS, epoch)
    for saver in _savers(graph):
        fdl.build(saver)  # it raises if the user's own intervals exclude each other
        fdl.assign(saver, every_n_train_steps=STEPS, train_time_interval=None, every_n_epochs=None)


def _savers(graph: Any) -> list[Any]:
    return [*as_list(get(get(graph, "log"), "ckpt")), *callbacks_of(graph, ModelCheckpoint)]
