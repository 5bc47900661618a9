"""Turns one of our recipes into a small model that CPU ranks can train."""

from typing import Any

import fiddle as fdl
import nemo_run as run
import torch

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.rehearsal.data import CountingData
from nemo_overlap.rehearsal.emulated import emulated_accelerator, emulated_layers
from nemo_overlap.rehearsal.layers import cpu_layer_spec
from nemo_overlap.rehearsal.progress import Progress
from nemo_overlap.rehearsal.trainer import RehearsalTrainer

_VALIDATION_BATCHES = 2
_NEEDS_A_GPU = (
    *("apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion", "cross_entropy_loss_fusion"),
    *("masked_softmax_fusion", "persist_layer_norm", "layernorm_zero_centered_gamma"),
    "use_transformer_engine_full_layer_spec",
    "deallocate_pipeline_outputs",  # gloo may still be sending the output that this frees
)


def shrink(graph: Any, job: Job, options: RunOptions, keys: Pins) -> None:
    _shrink_model(graph.model.config, job, options)
    if job.emulated:
        # FSDP draws the weights as it shards each layer.
        _use_the_emulated_gpu(graph, None if keys[Layout.fsdp] else options.seed)
    else:
        _use_the_cpu(graph, options.seed)

    if job.synthetic_data:
        fdl.update_callable(graph.data, CountingData)
    else:  # a small file has too few documents for NeMo's shares
        graph.data.split = "90,10,0" if keys[Schedule.validate_every] else "100,0,0"
    fdl.assign(graph.data, num_workers=0, pin_memory=False)

    trainer = graph.trainer
    fdl.update_callable(trainer, RehearsalTrainer)
    fdl.assign(trainer, logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer.limit_val_batches = _VALIDATION_BATCHES
    trainer.callbacks.append(run.Config(Progress))
    graph.log.tensorboard = None


def _shrink_model(config: Any, job: Job, options: RunOptions) -> None:
    model = job.model
    fdl.assign(
        config,
        num_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        ffn_hidden_size=model.ffn,
        num_moe_experts=model.experts or None,
        vocab_size=None if options.tokenizer else model.vocab,
        hidden_dropout=0.0,  # each layout draws other masks, so with dropout no two would give the same losses
        attention_dropout=0.0,
    )


def _use_the_cpu(graph: Any, seed: int) -> None:
    fdl.assign(
        graph.model.config,
        **dict.fromkeys(_NEEDS_A_GPU, False),
        params_dtype=torch.float32,
        bf16=False,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=True,  # the stand-in has Apex's kernel, which deferral needs
        transformer_layer_spec=run.Partial(cpu_layer_spec, seed=seed),
    )
    graph.trainer.accelerator = "cpu"
    graph.trainer.strategy.process_group_backend = "gloo"


def _use_the_emulated_gpu(graph: Any, seed: int | None) -> None:
    graph.model.config.transformer_layer_spec = run.Config(emulated_layers, seed=seed)
    graph.model.config.use_cpu_initialization = seed is not None
    graph.trainer.accelerator = run.Config(emulated_accelerator)
