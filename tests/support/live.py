"""A real trainer and model as they are when `Callback.setup` runs, on a node that has only been described."""

import copy
import dataclasses
import sys
import types
from itertools import product
from unittest import mock

import fiddle as fdl
import nemo_run as run
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm.api import _validate_config

from nemo_overlap.node.probe import Probe
from tests.support.driver import ANSWERS
from tests.support.training import on_node


@dataclasses.dataclass
class SmallGPT(llm.GPTConfig):
    """Once GPTConfig itself has been built in a process, NeMo stops recording the arguments of its subclasses."""


def be_on(gpu, monkeypatch, apex=True):
    major, minor, memory, name = ANSWERS[gpu]
    monkeypatch.setattr("nemo_overlap.training.live_plan.probe", lambda: Probe(name, (major, minor), memory, 8))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (major, minor))
    if apex:
        monkeypatch.setitem(sys.modules, "fused_weight_gradient_mlp_cuda", types.ModuleType("apex"))


def trainer_and_model(
    callback, tp=1, pp=1, vp=None, cp=1, dp=1, sp=None, precision=None, ddp=None, data=None, **config
):
    shape = dict(num_layers=8, hidden_size=1024, num_attention_heads=8, ffn_hidden_size=4096, seq_length=1024)
    model = llm.GPTModel(SmallGPT(**shape | {"gradient_accumulation_fusion": True} | config))
    strategy = nl.MegatronStrategy(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        context_parallel_size=cp,
        sequence_parallel=tp > 1 if sp is None else sp,
        ddp=DistributedDataParallelConfig(**ddp or {}),
    )
    plugin = nl.MegatronMixedPrecision(**precision or dict(precision="bf16-mixed", params_dtype=torch.bfloat16))
    trainer = nl.Trainer(
        accelerator="cpu",
        devices=tp * pp * cp * dp,
        strategy=strategy,
        plugins=plugin,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
    )
    sizes = dict(seq_length=1024, micro_batch_size=2, global_batch_size=16 * dp)
    trainer.datamodule = llm.MockDataModule(tokenizer=NullTokenizer(255), **sizes | (data or {}))
    model.__io__.optim = model.optim.__io__  # as llm.pretrain leaves it
    strategy.connect(model)
    return trainer, model


def set_up(callback, **job):
    trainer, model = trainer_and_model(callback, **job)
    callback.setup(trainer, model, "fit")
    return trainer, model


def landing_on(gpu, recipe, monkeypatch, nodes=8, **executor):
    major, minor, memory, name = ANSWERS[gpu]
    monkeypatch.setattr("nemo_overlap.node.boot.probe", lambda: Probe(name, (major, minor), memory, 8))
    return on_node(recipe, monkeypatch, run.SlurmExecutor(account="a", nodes=nodes, ntasks_per_node=8, **executor))


def buildable_on_cpu(recipe):
    """Without the settings whose constructors look for Transformer Engine's kernels. Preflight's tests have them."""
    recipe = copy.deepcopy(recipe)
    recipe.model.config.apply_rope_fusion = recipe.optim.config.use_precision_aware_optimizer = False
    recipe.model.config.moe_permute_fusion = False
    fdl.assign(recipe.trainer, accelerator="cpu", logger=False)
    return recipe


def connected(recipe):
    built = fdl.build(buildable_on_cpu(recipe)).keywords
    model, trainer = built["model"], built["trainer"]
    _validate_config(model, built["data"], trainer)
    built["optim"].connect(model)
    trainer.strategy.connect(model)  # validates the model's config a second time, with the layout in it
    trainer.datamodule = built["data"]
    return trainer, model


def layers_built(config, layout):
    """Counts the layers that Megatron builds over all stages and chunks."""
    total, chunks = 0, layout.vp if layout.vp > 1 else None
    for chunk, rank in product(range(layout.vp), range(layout.pp)):
        state = dict(_MPU_PIPELINE_MODEL_PARALLEL_RANK=rank, _VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=chunks)
        with mock.patch.multiple("megatron.core.parallel_state", **state):
            total += get_num_layers_to_build(config, chunk if chunks else None, rank)
    return total
