"""Builds the `run.Partial` of one of our recipes."""

from pathlib import PurePosixPath
from typing import Any

import nemo_run as run
from megatron.core.distributed import DistributedDataParallelConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm.recipes.log.default import default_log, default_resume, tensorboard_logger
from nemo.collections.llm.recipes.optim.adam import distributed_fused_adam_with_cosine_annealing
from nemo.collections.llm.recipes.precision import mixed_precision
from nemo.lightning.pytorch.callbacks.garbage_collection import GarbageCollectionCallback
from nemo.utils.exp_manager import TimingCallback

from nemo_overlap.graph.apply import apply_plan, writing_as_ours
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.hardware import GPUS, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import CALLBACK_KEYS, only
from nemo_overlap.plan.recipe import Recipe
from nemo_overlap.plan.resolve import REHEARSAL_HARDWARE, resolve
from nemo_overlap.training.callback import CommOverlapCallback

_BENCHMARK_STEPS = 50
# NeMo sizes the data index by the step count, and builds it while the GPUs wait; its own default is over a million.
_TRAINING_STEPS = 10_000


def build_recipe(recipe: Recipe, keys: dict[str, Any]) -> Any:
    node = Node.of_this_process()
    if node and node.task.job and node.task.job.recipe == recipe.name:
        keys = node.task.keys | keys  # under `nemo-overlap exec`, they need not be repeated
    job, request = describe(recipe, keys)
    with writing_as_ours():
        graph = _graph(recipe, job, keys)
        if job.rehearsal:
            from nemo_overlap.graph.twin import shrink  # a GPU run never loads the CPU stand-in

            shrink(graph, job, keys)
    if node and node.probe and not job.rehearsal:
        plan = node.plan(job, request)
    else:
        plan = resolve(job, _hardware_until_the_node_knows(job), request, advise=False)
    # Errors wait for the check: an override or the executor's size may yet mend them.
    apply_plan(graph, plan)
    return graph


def _hardware_until_the_node_knows(job: Job) -> Hardware:
    if job.rehearsal:
        return REHEARSAL_HARDWARE
    return Hardware(GPUS.get(job.gpu) or next(gpu for gpu in GPUS.values() if gpu.supports(job.precision)))


def _graph(recipe: Recipe, job: Job, keys: dict[str, Any]) -> Any:
    # Naming the vocabulary stops NeMo from padding it by TP, which would make it depend on the GPU.
    config = run.Config(getattr(llm, recipe.nemo_config), vocab_size=recipe.model.vocab)
    if keys.get("token_dropping"):
        config.moe_expert_capacity_factor = 1.0
        config.moe_pad_expert_input_to_capacity = True
    steps = keys.get("max_steps", _BENCHMARK_STEPS if job.synthetic_data else _TRAINING_STEPS)
    name = keys.get("name", recipe.name)
    log = default_log(dir=keys.get("dir"), name=name, tensorboard_logger=tensorboard_logger(name=name))
    graph = run.Partial(
        llm.pretrain,
        model=run.Config(getattr(llm, recipe.nemo_model), config=config),
        data=_data(job, keys),
        trainer=_trainer(recipe, job, keys, steps),
        log=log,
        resume=default_resume(),
        optim=distributed_fused_adam_with_cosine_annealing(
            precision={"fp16": "16-mixed", "fp32": "32"}.get(job.precision, "bf16-mixed"),
            max_lr=keys.get("lr", recipe.lr),
            warmup_steps=min(2000, steps // 10),
        ),
    )
    if job.synthetic_data or job.rehearsal:  # these must leave no checkpoint for a real run to resume from
        graph.log.ckpt = None
        graph.resume = None
        graph.trainer.enable_checkpointing = False
        graph.trainer.limit_val_batches = 0
        graph.trainer.limit_test_batches = 0
    return graph


def _trainer(recipe: Recipe, job: Job, keys: dict[str, Any], steps: int) -> Any:
    record = {
        "name": recipe.name,
        "keys": {key: value for key, value in keys.items() if key not in CALLBACK_KEYS},
        "deferral_limit": job.deferral_limit,
    }
    return run.Config(
        nl.Trainer,
        accelerator="gpu",
        strategy=run.Config(
            nl.MegatronStrategy,
            ddp=run.Config(DistributedDataParallelConfig, grad_reduce_in_fp32=job.grad_reduce_in_fp32),
            use_sharp=keys.get("sharp", False),
        ),
        plugins=_precision(job),
        callbacks=[
            run.Config(TimingCallback),
            run.Config(GarbageCollectionCallback, gc_interval_train=100, gc_interval_val=100),
            run.Config(CommOverlapCallback, **only(keys, CALLBACK_KEYS), recipe=record),
        ],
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
    prefix = keys["data_path"].removesuffix(".bin").removesuffix(".idx")
    # By default the index goes beside the data, which is often read-only.
    index = str(PurePosixPath(keys.get("dir", "nemo_experiments"), "data_index"))
    return run.Config(
        llm.PreTrainingDataModule,
        paths=[prefix],
        seq_length=job.seq_length,
        tokenizer=tokenizer,
        index_mapping_dir=index,
    )
