"""Reads a job off NeMo's configs, in a recipe or in the live trainer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import fiddle as fdl
from nemo.collections import llm

from nemo_overlap.mcore.access import class_of, explicit_arguments, get, is_a
from nemo_overlap.mcore.configs import read_micro_batch_size, sampler_of
from nemo_overlap.mcore.observed import read_observed, read_precision
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.observed_config import ObservedConfig, RecipeSettings
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.layer_spec import has_local_layers
from nemo_overlap.training.model_shape import read_model


def read_job(configs: NemoConfigs, num_nodes: int, gpus_per_node: int, adapters: Any) -> Job:
    """Makes a job of configs about which nothing else is known. `adapters` is NeMo's PEFT, if the job has one."""
    global_batch_size = read_global_batch_size(configs, num_nodes * gpus_per_node)
    bare = Job(read_model(configs), num_nodes, gpus_per_node, global_batch_size, _read_seq_length(configs))
    return amend_job(bare, configs, adapters)


def amend_job(job: Job, configs: NemoConfigs, adapters: Any) -> Job:
    """Lays over a job all that the configs say, but for its size and its global batch. The rest stays."""
    fine_tunes = is_a(configs.data, llm.FineTuningDataModule)
    targets = _lora_targets(adapters)
    in_fp32 = Job.grad_reduce_in_fp32.name
    return replace(
        job,
        model=replace(read_model(configs), ends_count_as_layers=job.model.ends_count_as_layers),
        seq_length=_read_seq_length(configs),
        model_seq_length=get(configs.config, "seq_length"),
        precision=read_precision(configs),
        grad_reduce_in_fp32=get(configs.owner_of(in_fp32), in_fp32, False),
        adapters=bool(adapters),
        adapter_rank=get(adapters, "dim") if targets else 0,
        adapted_linears=targets,
        synthetic_data=is_a(configs.data, llm.MockDataModule),
        ragged_batches=fine_tunes and not _option(get(configs.data, "dataset_kwargs"), "pad_to_max_length"),
        te_layers=not (job.without_gpu or has_local_layers(configs.config)),
        megatron_ddp=configs.ddp is not None or _names_megatrons_ddp(configs.strategy),
        config=_read_config(configs),
    )


def read_global_batch_size(configs: NemoConfigs, gpus: int) -> int:
    stated = get(sampler_of(configs), "global_batch_size") or get(configs.data, "global_batch_size")
    size: int = read_micro_batch_size(configs) * gpus if stated is None else stated
    return size


def _read_seq_length(configs: NemoConfigs) -> int:
    of_data = get(sampler_of(configs), "seq_len") or get(configs.data, "seq_length")
    length: int = of_data or get(configs.config, "seq_length")
    return length


def _names_megatrons_ddp(strategy: Any) -> bool:
    return isinstance(strategy, fdl.Buildable) and get(strategy, "ddp") != "pytorch"


def _read_config(configs: NemoConfigs) -> ObservedConfig:
    config = read_observed(configs)
    if isinstance(configs.config, fdl.Buildable):  # its default only says whether the login node has Apex
        fuses = explicit_arguments(configs.config).get(RecipeSettings.gradient_accumulation_fusion.name)
        config = replace(config, gradient_accumulation_fusion=fuses)
    if isinstance(configs.trainer, fdl.Buildable):  # Lightning takes None for True
        return replace(config, enable_checkpointing=get(configs.trainer, "enable_checkpointing", True))
    return replace(config, enable_checkpointing=bool(configs.trainer.checkpoint_callbacks))


def _lora_targets(adapters: Any) -> list[str] | None:
    """Names the linear layers that plain LoRA adapts. A pattern may mean only some layers, and counts for all."""
    if class_of(adapters) is not llm.peft.LoRA:
        return None
    return sorted({str(target).rpartition(".")[2].strip("*") for target in get(adapters, "target_modules", ())})


def _option(options: Any, name: str) -> Any:
    return options.get(name) if isinstance(options, Mapping) else get(options, name)
