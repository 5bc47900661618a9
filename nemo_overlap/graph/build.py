"""Builds the `run.Partial` of one of our recipes."""

import hashlib
from pathlib import PurePosixPath
from typing import Any

import fiddle as fdl
import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm.recipes.log.default import default_log, default_resume, tensorboard_logger, wandb_logger
from nemo.collections.llm.recipes.optim.adam import distributed_fused_adam_with_cosine_annealing
from nemo.collections.llm.recipes.precision import mixed_precision

from nemo_overlap.graph.apply import apply_plan, writing_as_plan
from nemo_overlap.graph.callbacks import callbacks_for
from nemo_overlap.graph.checkpoints import set_checkpoints
from nemo_overlap.plan.blend import is_blend_file, prefix_of, read_blend
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.hardware import GPUS, Hardware, Precision
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resolve import rehearsal_hardware, resolve
from nemo_overlap.plan.rules.nemo_quirks import RUNS_FOLDER

_OPTIMIZER_PRECISION: dict[Precision, str] = {"fp16": "16-mixed", "fp32": "32"}
_PRECISION_PLUGINS: dict[Precision, Any] = {
    "bf16": mixed_precision.bf16_mixed,
    "fp16": mixed_precision.fp16_mixed,
    "fp8": mixed_precision.bf16_with_fp8_mixed,
    "mxfp8": mixed_precision.bf16_with_mxfp8_mixed,
}


def build_recipe(recipe: Recipe, keys: Pins) -> Any:
    """Builds the graph with a provisional plan. Errors wait: an override or the executor's size may yet mend them."""
    job, request = describe(recipe, keys)
    options = keys.laid_over(RunOptions())
    with writing_as_plan():
        graph = _graph(recipe, job, options, callbacks_for(job, keys))
        if job.rehearsal:
            from nemo_overlap.graph.rehearsal_model import shrink  # a GPU run never loads the CPU stand-in

            shrink(graph, job, options, keys)
    apply_plan(graph, resolve(job, _hardware_until_the_node_knows(job), request, advise=False))
    return graph


def _hardware_until_the_node_knows(job: Job) -> Hardware:
    if job.rehearsal:
        return rehearsal_hardware(job)
    return Hardware(GPUS.get(job.gpu) or next(gpu for gpu in GPUS.values() if gpu.supports(job.precision)))


def _graph(recipe: Recipe, job: Job, options: RunOptions, callbacks: list[Any]) -> Any:
    # Naming the vocabulary stops NeMo from padding it by TP, which would make it depend on the GPU.
    config = run.Config(getattr(llm, recipe.nemo_config), vocab_size=recipe.model.vocab, **recipe.model_settings)
    if options.token_dropping:
        config.moe_expert_capacity_factor = 1.0
        config.moe_pad_expert_input_to_capacity = True
    if job.deterministic:
        fdl.assign(config, deterministic_mode=True, cross_entropy_loss_fusion=False)
    name = options.name or recipe.name
    log = default_log(dir=options.dir, name=name, tensorboard_logger=tensorboard_logger(name=name))
    if options.wandb_project:
        log.wandb = _wandb_logger(job, options.wandb_project, name)
    graph = run.Partial(
        llm.pretrain,
        model=run.Config(getattr(llm, recipe.nemo_model), config=config),
        data=_data(job, options),
        trainer=_trainer(job, options, callbacks),
        log=log,
        resume=default_resume(),
        optim=distributed_fused_adam_with_cosine_annealing(
            precision=_OPTIMIZER_PRECISION.get(job.precision, "bf16-mixed")
        ),
    )
    set_checkpoints(graph, job, options)
    return graph


def _wandb_logger(job: Job, project: str, name: str) -> Any:
    logger = wandb_logger(project=project, name=name)
    logger.save_dir = name  # NeMo puts `dir` before it
    if job.saves:  # each requeue continues the same W&B run
        logger.id = hashlib.sha256(f"{job.recipe} {job.rehearsal} {job.run_dir}".encode()).hexdigest()[:16]
    return logger


def _trainer(job: Job, options: RunOptions, callbacks: list[Any]) -> Any:
    return run.Config(
        nl.Trainer,
        accelerator="gpu",
        strategy=run.Config(
            nl.MegatronStrategy,
            ddp=run.Config(DistributedDataParallelConfig, grad_reduce_in_fp32=job.grad_reduce_in_fp32),
            use_sharp=options.sharp,
        ),
        plugins=_precision(job),
        callbacks=callbacks,
        limit_test_batches=0 if job.synthetic_data or job.rehearsal else 50,
        use_distributed_sampler=False,
    )


def _precision(job: Job) -> Any:
    if job.precision == "fp32":
        return run.Config(nl.MegatronMixedPrecision, precision="32")
    plugin = _PRECISION_PLUGINS[job.precision]()
    plugin.grad_reduce_in_fp32 = job.grad_reduce_in_fp32
    if job.precision == "mxfp8":  # with these, NeMo would never copy the updated weights back
        plugin.reuse_grad_buf_for_mxfp8_param_ag = False
        plugin.fp8_param_gather = False
    return plugin


def _data(job: Job, options: RunOptions) -> Any:
    if (source := options.tokenizer) is None:
        tokenizer = run.Config(NullTokenizer, vocab_size=job.model.vocab - 1)  # it adds an end-of-document token
    elif source.endswith(".model"):
        tokenizer = run.Config(SentencePieceTokenizer, model_path=source)
    else:
        tokenizer = run.Config(AutoTokenizer, pretrained_model_name=source)
    if (path := options.data_path) is None:
        return run.Config(llm.MockDataModule, seq_length=job.seq_length, tokenizer=tokenizer)
    paths = run.Config(read_blend, path=path) if is_blend_file(path) else [prefix_of(path)]
    # By default the index goes beside the data, which is often read-only.
    index = str(PurePosixPath(options.dir or RUNS_FOLDER, "data_index"))
    return run.Config(
        llm.PreTrainingDataModule,
        paths=paths,
        seed=options.seed,
        seq_length=job.seq_length,
        tokenizer=tokenizer,
        index_mapping_dir=index,
    )
