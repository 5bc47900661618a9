"""Trains a rehearsal in forked ranks, and brings back what each of them saw."""

import gc
import json
import os
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fiddle as fdl
import nemo_run as run
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.mlp import MLP
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.emulator.device import issued
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE

STEPS = 6
NO_OVERLAP = dict(overlap_grad_reduce=False, overlap_p2p_comm=False, defer_embedding_wgrad_compute=False)


class Recorder(Callback):
    def __init__(self, folder):
        self.folder = folder
        self.seen = {"losses": [], "norms": [], "collecting": [], "rates": [], "mlp_passes": 0}

    def on_train_start(self, trainer, _):
        for module in trainer.strategy.megatron_parallel.modules():
            if isinstance(module, MLP):
                module.register_forward_hook(self.count_mlp_pass)
        with get_cuda_rng_tracker().fork():
            tracked = torch.rand(1).item()
        self.seen["random"] = [random.random(), torch.rand(1).item(), tracked]

    def count_mlp_pass(self, *_):
        self.seen["mlp_passes"] += 1

    def on_train_batch_start(self, trainer, *_):
        groups = trainer.optimizers[0].param_groups
        self.seen["rates"].append(groups[0]["lr"])
        self.seen["decays"] = sorted({group["weight_decay"] for group in groups})

    def on_train_batch_end(self, trainer, *_):
        self.seen["losses"].append(float(trainer.callback_metrics["reduced_train_loss"]))
        self.seen["norms"].append(float(trainer.callback_metrics.get("grad_norm", "nan")))  # fp16 may skip steps
        self.seen["collecting"].append(gc.isenabled())

    def on_train_end(self, trainer, model):
        self.seen["collecting"].append(gc.isenabled())
        chunks = list(trainer.strategy.megatron_parallel)
        self.seen |= {
            "issued": issued,
            "layers": [sum(isinstance(module, TransformerLayer) for module in chunk.modules()) for chunk in chunks],
            "optimized": sum(each.numel() for group in trainer.optimizers[0].param_groups for each in group["params"]),
            "threads": torch.get_num_threads(),
            "buckets": [len(vars(chunk.module).get("bucket_groups", ())) for chunk in chunks],
            "chunks_overlap_p2p": [chunk.config.overlap_p2p_comm for chunk in chunks],
            "saved_model_arguments": sorted(model.__io__.config.__arguments__),
            "saved_callbacks": [type(callback).__name__ for callback in trainer.__io__.callbacks],
        }
        Path(self.folder, f"{trainer.global_rank}.json").write_text(json.dumps(self.seen))


@dataclass
class Run:
    ranks: list

    @property
    def losses(self):
        return self.ranks[0]["losses"]

    @property
    def norms(self):
        return self.ranks[0]["norms"]

    @property
    def rates(self):
        return self.ranks[0]["rates"]

    @property
    def issued(self):
        return sum((Counter(rank["issued"]) for rank in self.ranks), Counter())


def adding(**hooks):
    """An edit that adds a callback with these hooks."""
    return lambda recipe: recipe.trainer.callbacks.append(LambdaCallback(**hooks))


def train(factory, edit=None, **keys):
    with tempfile.TemporaryDirectory() as folder:
        recipe = factory(**{"rehearse": True, "max_steps": STEPS, "dir": folder} | keys)
        if edit:
            edit(recipe)
        return run_recipe(recipe)


def on_node(recipe, monkeypatch, executor=None, plugin=None):
    """The recipe as a compute node loads it after submission, within this process."""
    executor = executor or run.LocalExecutor()
    for left_by_the_last_job in (JOB_VARIABLE, NODE_VARIABLE):
        monkeypatch.delenv(left_by_the_last_job, raising=False)
    (plugin or PerfEnvPlugin()).setup(recipe, executor)
    saved = ZlibJSONSerializer().serialize(recipe)
    monkeypatch.setenv(JOB_VARIABLE, executor.env_vars[JOB_VARIABLE])
    monkeypatch.setenv(NODE_VARIABLE, "")
    return ZlibJSONSerializer().deserialize(saved)


def submitted(recipe, monkeypatch):
    return run_recipe(on_node(recipe, monkeypatch))


def run_recipe(recipe):
    os.environ.pop("NEMO_EXPM_VERSION", None)  # NeMo leaves the last run's folder name here
    with tempfile.TemporaryDirectory() as folder:
        recipe.trainer.callbacks.append(run.Config(Recorder, folder))
        fdl.build(recipe)()
        return Run([json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))])
