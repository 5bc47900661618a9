"""Builds the `run.Partial` of one of our recipes."""

import copy
from typing import Any

import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.llm.recipes.log.default import default_log, default_resume, tensorboard_logger
from nemo.collections.llm.recipes.optim.adam import distributed_fused_adam_with_cosine_annealing

from nemo_overlap.graph.apply import apply_plan, writing_as_plan
from nemo_overlap.graph.callbacks import callbacks_for
from nemo_overlap.graph.checkpoints import set_checkpoints
from nemo_overlap.graph.parts import (
    OPTIMIZER_PRECISION,
    data_module,
    precision_plugin,
    set_model_options,
    tokenizer_for,
    wandb_logger_for,
)
from nemo_overlap.plan.from_keys import describe, with_own_tokenizer
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resolve import rehearsal_hardware, resolve


def build_recipe(recipe: Recipe, keys: Pins) -> Any:
    """Builds the graph with a provisional plan. Errors wait: an override or the executor's size may yet mend them."""
    keys = with_own_tokenizer(recipe, keys)
    job, request = describe(recipe, keys)
    options = keys.laid_over(RunOptions())
    with writing_as_plan():
        graph = _graph(recipe, job, options, callbacks_for(recipe, job, keys))
        if job.rehearsal:
            from nemo_overlap.graph.rehearsal_model import shrink  # a GPU run never loads the CPU stand-in

            shrink(graph, job, options, keys)
    apply_plan(graph, resolve(job, hardware_until_the_node_knows(job), request, advise=False))
    return graph


def hardware_until_the_node_knows(job: Job) -> Hardware:
    if job.rehearsal:
        return rehearsal_hardware(job)
    return Hardware(GPUS.get(job.gpu) or next(gpu for gpu in GPUS.values() if gpu.supports(job.precision)))


def _graph(recipe: Recipe, job: Job, options: RunOptions, callbacks: list[Any]) -> Any:
    # Naming the vocabulary stops NeMo from padding it by TP, which would make it depend on the GPU.
    config = run.Config(
        getattr(llm, recipe.nemo_config), vocab_size=recipe.model.vocab, **copy.deepcopy(recipe.model_settings)
    )
    set_model_options(config, job, options)
    name = options.name or recipe.name
    log = default_log(dir=options.dir, name=name, tensorboard_logger=tensorboard_logger(name=name))
    if options.wandb_project:
        log.wandb = wandb_logger_for(job, options.wandb_project, name)
    graph = run.Partial(
        llm.pretrain,
        model=run.Config(getattr(llm, recipe.nemo_model), config=config),
        data=data_module(job, options, tokenizer_for(job, options.tokenizer)),
        trainer=_trainer(job, options, callbacks),
        log=log,
        resume=default_resume(),
        optim=distributed_fused_adam_with_cosine_annealing(
            precision=OPTIMIZER_PRECISION.get(job.precision, "bf16-mixed")
        ),
    )
    set_checkpoints(graph, job, options)
    return graph


def _trainer(job: Job, options: RunOptions, callbacks: list[Any]) -> Any:
    return run.Config(
        nl.Trainer,
        accelerator="gpu",
        strategy=run.Config(
            nl.MegatronStrategy,
            ddp=run.Config(DistributedDataParallelConfig, grad_reduce_in_fp32=job.grad_reduce_in_fp32),
            use_sharp=options.sharp,
        ),
        plugins=precision_plugin(job),
        callbacks=callbacks,
        limit_test_batches=0 if job.synthetic_data or job.rehearsal else 50,
        use_distributed_sampler=False,
    )
