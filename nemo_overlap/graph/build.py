"""Builds the `run.Partial` of one of our recipes."""

from pathlib import PurePosixPath
from typing import Any

import fiddle as fdl
import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm.recipes.log.default import default_log, default_resume, tensorboard_logger
from nemo.collections.llm.recipes.optim.adam import distributed_fused_adam_with_cosine_annealing
from nemo.collections.llm.recipes.precision import mixed_precision

from nemo_overlap.graph.apply import apply_plan, writing_as_ours
from nemo_overlap.graph.callbacks import DEFAULT_SEED, callbacks_for
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.blend import is_blend_file, prefix_of, read_blend
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.hardware import GPUS, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.recipe import Recipe
from nemo_overlap.plan.resolve import rehearsal_hardware, resolve
from nemo_overlap.plan.resume import kept_mathematics

_BENCHMARK_STEPS = 50
# NeMo sizes the data index by the step count, and builds it while the GPUs wait; its own default is over a million.
_TRAINING_STEPS = 10_000


def build_recipe(recipe: Recipe, keys: dict[str, Any]) -> Any:
    node = Node.of_this_process()
    if node and node.task.job and node.task.job.recipe == recipe.name and node.task.keys is not None:
        keys = node.task.keys | keys  # under `nemo-overlap exec`, they need not be repeated
    else:
        node = None
    job, request = describe(recipe, keys)
    if node and node.kept:
        keys = keys | kept_mathematics(job, node.kept)
        job = describe(recipe, keys)[0]
    with writing_as_ours():
        graph = _graph(recipe, job, keys)
        if job.rehearsal:
            from nemo_overlap.graph.twin import shrink  # a GPU run never loads the CPU stand-in

            shrink(graph, job, keys)
    if node and job.rehearsal == (node.probe is None):
        plan = node.plan(job, request)
    else:
        plan = resolve(job, _hardware_until_the_node_knows(job), request, advise=False)
    # Errors wait for the check: an override or the executor's size may yet mend them.
    apply_plan(graph, plan)
    return graph


def _hardware_until_the_node_knows(job: Job) -> Hardware:
    if job.rehearsal:
        return rehearsal_hardware(job)
    return Hardware(GPUS.get(job.gpu) or next(gpu for gpu in GPUS.values() if gpu.supports(job.precision)))


def _graph(recipe: Recipe, job: Job, keys: dict[str, Any]) -> Any:
    # Naming the vocabulary stops NeMo from padding it by TP, which would make it depend on the GPU.
    config = run.Config(getattr(llm, recipe.nemo_config), vocab_size=recipe.model.vocab, **recipe.model_settings)
    if keys.get("token_dropping"):
        config.moe_expert_capacity_factor = 1.0
        config.moe_pad_expert_input_to_capacity = True
    if job.deterministic:
        fdl.assign(config, deterministic_mode=True, cross_entropy_loss_fusion=False)
    steps = keys.get("max_steps", _BENCHMARK_STEPS if job.synthetic_data else _TRAINING_STEPS)
    name = keys.get("name", recipe.name)
    log = default_log(dir=keys.get("dir"), name=name, tensorboard_logger=tensorboard_logger(name=name))
    graph = run.Partial(
        llm.pretrain,
        model=run.Config(getattr(llm, recipe.nemo_model), config=config),
        data=_data(job, keys),
        trainer=_trainer(job, keys, steps),
        log=log,
        resume=default_resume(),
        optim=distributed_fused_adam_with_cosine_annealing(
            precision={"fp16": "16-mixed", "fp32": "32"}.get(job.precision, "bf16-mixed"),
            max_lr=keys.get("lr", recipe.lr),
            warmup_steps=min(2000, steps // 10),
        ),
    )
    _set_checkpoints(graph, job, keys)
    return graph


def _set_checkpoints(graph: Any, job: Job, keys: dict[str, Any]) -> None:
    validates = not (job.synthetic_data or job.rehearsal)
    if not validates:
        fdl.assign(graph.trainer, limit_val_batches=0, limit_test_batches=0)
    if job.saves:
        graph.log.ckpt.save_optim_on_train_end = True  # so that a finished run can be extended
        if "save_every" in keys:
            fdl.assign(graph.log.ckpt, every_n_train_steps=keys["save_every"], train_time_interval=None)
        if not validates:  # there is no loss to rank checkpoints by, so only the last is kept
            fdl.assign(graph.log.ckpt, monitor=None, save_top_k=0, filename="{step}")
    else:  # a benchmark must neither resume from a real run's checkpoint, nor leave one for it
        graph.log.ckpt = None
        graph.trainer.enable_checkpointing = False
        graph.resume.resume_if_exists = False
    if "restore_from" in keys:
        graph.resume.restore_config = run.Config(nl.RestoreConfig, path=keys["restore_from"])


def _trainer(job: Job, keys: dict[str, Any], steps: int) -> Any:
    return run.Config(
        nl.Trainer,
        accelerator="gpu",
        strategy=run.Config(
            nl.MegatronStrategy,
            ddp=run.Config(DistributedDataParallelConfig, grad_reduce_in_fp32=job.grad_reduce_in_fp32),
            use_sharp=keys.get("sharp", False),
        ),
        plugins=_precision(job),
        callbacks=callbacks_for(job, keys),
        max_steps=steps,
        val_check_interval=min(2000, steps),
        limit_val_batches=32,
        limit_test_batches=50,
        use_distributed_sampler=False,
    )


def _precision(job: Job) -> Any:
    if job.precision == "fp32":
        return run.Config(nl.MegatronMixedPrecision, precision="32")
    plugin = {
        "bf16": mixed_precision.bf16_mixed,
        "fp16": mixed_precision.fp16_mixed,
        "fp8": mixed_precision.bf16_with_fp8_mixed,
        "mxfp8": mixed_precision.bf16_with_mxfp8_mixed,
    }[job.precision]()
    plugin.grad_reduce_in_fp32 = job.grad_reduce_in_fp32
    if job.precision == "mxfp8":  # with these, NeMo would never copy the updated weights back
        plugin.reuse_grad_buf_for_mxfp8_param_ag = False
        plugin.fp8_param_gather = False
    return plugin


def _data(job: Job, keys: dict[str, Any]) -> Any:
    if (source := keys.get("tokenizer")) is None:
        tokenizer = run.Config(NullTokenizer, vocab_size=job.model.vocab - 1)  # it adds an end-of-document token
    elif source.endswith(".model"):
        tokenizer = run.Config(SentencePieceTokenizer, model_path=source)
    else:
        tokenizer = run.Config(AutoTokenizer, pretrained_model_name=source)
    if job.synthetic_data:
        return run.Config(llm.MockDataModule, seq_length=job.seq_length, tokenizer=tokenizer)
    path = keys["data_path"]
    paths = run.Config(read_blend, path=path) if is_blend_file(path) else [prefix_of(path)]
    # By default the index goes beside the data, which is often read-only.
    index = str(PurePosixPath(keys.get("dir", "nemo_experiments"), "data_index"))
    return run.Config(
        llm.PreTrainingDataModule,
        paths=paths,
        seed=keys.get("seed", DEFAULT_SEED),
        seq_length=job.seq_length,
        tokenizer=tokenizer,
        index_mapping_dir=index,
    )
