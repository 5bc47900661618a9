"""Turns a recipe into one that CPU ranks can train: a small model of it, or on the emulated GPU the whole."""

import functools
from typing import Any

import fiddle as fdl
import nemo_run as run
import torch

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.rehearsal.data import CountingData
from nemo_overlap.rehearsal.emulated import emulated_accelerator, emulated_layers
from nemo_overlap.rehearsal.layers import NEEDS_A_GPU, cpu_layer_spec
from nemo_overlap.rehearsal.progress import Progress
from nemo_overlap.rehearsal.trainer import RehearsalTrainer
from nemo_overlap.training.layer_spec import builds_layers_alike

_VALIDATION_BATCHES = 2


def shrink(graph: Any, job: Job, options: RunOptions, keys: Pins) -> None:
    config = graph.model.config
    if not job.full_size:
        _shrink_model(config, job, has_own_tokenizer=bool(options.tokenizer) or not job.synthetic_data)
    # Each layout draws other masks, so with dropout no two would give the same losses.
    fdl.assign(config, hidden_dropout=0.0, attention_dropout=0.0)
    if job.emulated:
        # FSDP draws the weights as it shards each layer.
        draws_alike = builds_layers_alike(config) and not (keys[Layout.fsdp] or job.full_size)
        _use_the_emulated_gpu(graph, options.seed if draws_alike else None)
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


def _shrink_model(config: Any, job: Job, has_own_tokenizer: bool) -> None:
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
        vocab_size=None if has_own_tokenizer else model.vocab,
    )
    smaller = {
        "make_vocab_size_divisible_by": 128,
        "moe_ffn_hidden_size": model.ffn,
        "moe_router_topk": model.experts_per_token or 2,
        "moe_shared_expert_intermediate_size": model.shared_ffn or None,
        "moe_layer_freq": [int(layer >= model.dense_layers) for layer in range(model.layers)]
        if model.dense_layers
        else 1,
        "moe_router_num_groups": None,
        "moe_router_group_topk": None,
    }
    fdl.assign(config, **{name: value for name, value in smaller.items() if get(config, name) not in (None, value)})


def _use_the_cpu(graph: Any, seed: int) -> None:
    fdl.assign(
        graph.model.config,
        **dict.fromkeys(NEEDS_A_GPU, False),
        params_dtype=torch.float32,
        bf16=False,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=True,  # the stand-in has Apex's kernel, which deferral needs
        transformer_layer_spec=run.Partial(cpu_layer_spec, seed=seed),
    )
    graph.trainer.accelerator = "cpu"
    graph.trainer.strategy.process_group_backend = "gloo"


def _use_the_emulated_gpu(graph: Any, seed: int | None) -> None:
    config = graph.model.config
    own = {} if builds_layers_alike(config) else {"own": _own_spec(config)}
    config.transformer_layer_spec = run.Config(emulated_layers, seed=seed, **own)
    config.use_cpu_initialization = seed is not None
    graph.trainer.accelerator = run.Config(emulated_accelerator)


def _own_spec(config: Any) -> Any:
    """Returns the model's layer spec in a form that NeMo-Run can save."""
    spec = get(config, "transformer_layer_spec")
    if not isinstance(spec, functools.partial):
        return spec
    keywords = dict(spec.keywords)
    if "use_transformer_engine" in keywords:  # NeMo's default says whether this process has it, and the job's will
        keywords["use_transformer_engine"] = True
    return run.Partial(spec.func, *spec.args, **keywords)
