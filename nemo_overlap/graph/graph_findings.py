"""Mistakes that only a recipe's graph shows."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from nemo.collections import llm
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_overlap.graph.apply import RECOMPUTE_METHOD
from nemo_overlap.graph.broken_models import broken_model_errors
from nemo_overlap.graph.checkpoints import checkpoint_findings
from nemo_overlap.graph.pieces import callbacks_of, note_of
from nemo_overlap.mcore.access import class_of, explicit_arguments, get, is_a
from nemo_overlap.plan.findings import Finding, error, note, suggest, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules.starting_point import starting_point_errors
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.layer_spec import builds_layers_alike


def graph_findings(graph: Any, configs: NemoConfigs) -> Iterator[Finding]:
    yield from _strategy_findings(configs)
    yield from _callback_findings(graph, configs)
    yield from _fine_tuning_errors(configs)
    yield from _model_config_errors(graph, configs)
    yield from broken_model_errors(configs.config)
    yield from _vocabulary_findings(graph, configs)
    yield from checkpoint_findings(graph)
    yield from starting_point_errors(str(get(get(get(graph, "resume"), "restore_config"), "path", "")))


def _model_config_errors(graph: Any, configs: NemoConfigs) -> Iterator[Finding]:
    recomputes_layers = configs.read(*Layout.recompute.targets) == "full"
    if recomputes_layers and configs.read(RECOMPUTE_METHOD) is None and not note_of(graph).name:  # a plan sets ours
        message = "recompute_granularity='full' needs a method. Set model.config.recompute_method='block'."
        yield error("recompute-fields", message)
    pattern = get(configs.config, "moe_layer_freq", 1)
    has_dense_layers = not all(pattern) if isinstance(pattern, list) else pattern != 1
    if has_dense_layers and get(configs.config, "num_moe_experts") and builds_layers_alike(configs.config):
        message = (
            f"NeMo's usual layer spec ignores moe_layer_freq={pattern!r:.80}, and gives every layer experts. Set "
            "model.config.transformer_layer_spec=run.Partial(get_gpt_decoder_block_spec, use_transformer_engine=True)."
        )
        yield error("dense-layers-ignored", message)
    [split] = Layout.pipeline_split.targets
    if get(configs.config, split.field) and not configs.read(split):
        message = (
            f"NeMo overwrites model.config.{split.field} with None. Set it in trainer.strategy, or as pipeline_split."
        )
        yield error("pipeline-layout", message)
    flush = OverlapSettings.overlap_p2p_comm_warmup_flush.name
    if get(configs.config, flush) and (
        get(configs.config, "batch_p2p_comm") or not get(configs.config, "overlap_p2p_comm")
    ):
        message = (
            f"Megatron checks model.config.{flush}=True before any callback has turned the overlap on. Give it as a "
            "key instead, or also set model.config.overlap_p2p_comm=True and model.config.batch_p2p_comm=False."
        )
        yield error("warmup-flush-needs-p2p-overlap", message)


def _vocabulary_findings(graph: Any, configs: NemoConfigs) -> Iterator[Finding]:
    tokenizer = get(configs.data, "tokenizer")
    comes_later = get(graph, "tokenizer") == "model" or (tokenizer and not is_a(configs.data, llm.MockDataModule))
    if comes_later and not get(configs.config, "vocab_size") and not note_of(graph).keys[Job.rehearsal]:
        report = note if note_of(graph).searched is None else warning
        yield report(
            "memory-unchecked",
            "The vocabulary comes with the tokenizer, so the estimate takes GPT-2's, and the memory of a larger one "
            "went unchecked. Set model.config.vocab_size; nemo_overlap.preflight(recipe, gpu=...) then traces it too.",
        )


def _fine_tuning_errors(configs: NemoConfigs) -> Iterator[Finding]:
    if not is_a(configs.data, llm.FineTuningDataModule):
        return
    packed_length = get(get(configs.data, "packed_sequence_specs"), "packed_sequence_size", 0)
    if packed_length > 0 and (size := configs.read(*Layout.micro_batch_size.targets)) > 1:
        message = f"NeMo takes packed sequences one at a time, and micro_batch_size is {size}."
        yield error("packed-micro-batch", f"{message} Set it to 1, and pack longer sequences for more tokens.")
    needed = [] if get(configs.config, "calculate_per_token_loss") else ["model.config.calculate_per_token_loss=True"]
    if configs.read(*RecipeSettings.average_in_collective.targets):
        needed.append("trainer.strategy.ddp.average_in_collective=False")
    if needed and (configs.read(*Layout.cp.targets) or 1) > 1:
        message = "In fine-tuning with CP, all of a rank's tokens can be masked, so NeMo needs a loss for each token."
        yield error("cp-fine-tuning", f"{message} Set {' and '.join(needed)}.")


def _strategy_findings(configs: NemoConfigs) -> Iterator[Finding]:
    # MegatronStrategy hands any argument that it does not know to PyTorch's DDP, which it never builds.
    known = [
        name
        for kind in (
            *inspect.getmro(class_of(configs.strategy))[:-1],
            DDPStrategy,
            torch.nn.parallel.DistributedDataParallel,
        )
        for name in inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    ]
    for name in explicit_arguments(configs.strategy):
        if name not in (*known, "ckpt_include_optimizer"):  # dozens of NeMo's own recipes still pass that one
            report = warning if name == "expert_tensor_model_parallel_size" else error  # as its Llama 4 recipes do
            message = f"trainer.strategy.{name} is not a setting, and would be ignored. {suggest(name, known)}"
            yield report("unknown-key", message)
    [instances] = Layout.optimizer_instances.targets
    if (stated := get(configs.ddp, instances.field, 1)) not in (1, configs.read(instances)):
        message = f"NeMo overwrites trainer.strategy.ddp.{instances.field}={stated} with the strategy's own value."
        yield warning("unknown-key", f"{message} Set trainer.strategy.{instances.field} instead.")


def _callback_findings(graph: Any, configs: NemoConfigs) -> Iterator[Finding]:
    own = callbacks_of(graph, CommOverlapCallback)
    count = len(own + callbacks_of(graph, MegatronCommOverlapCallback))
    if count > 1:
        message = f"The trainer has {count} overlap callbacks, and the last overwrites the others. Keep one."
        report = error if own else warning
        yield report("overlap-callbacks", message)
    gathers = get(configs.ddp, OverlapSettings.overlap_param_gather.name)
    if count == 0 and gathers and not get(configs.ddp, OverlapSettings.overlap_grad_reduce.name):
        message = "Megatron supports ddp.overlap_param_gather only with overlap_grad_reduce. Turn both on, or both off."
        yield warning("param-overlap-needs-grad-overlap", message)
    if count == 0 and get(configs.config, OverlapSettings.tp_comm_overlap.name):
        message = "model.config.tp_comm_overlap=True, but no callback creates userbuffers. Use with_overlap(recipe)."
        yield error("overlap-callbacks", message)
