"""Callbacks that break a job after our own has set it up, so that no rule sees it and only a run can."""

import json
from pathlib import Path

import torch
from lightning.pytorch.callbacks import Callback
from megatron.core.transformer import transformer_block

from nemo_overlap.mcore.access import get
from nemo_overlap.training import expert_overlap
from nemo_overlap.training.configs import live_configs


class Overwrite(Callback):
    def __init__(self, part, values):
        self.part, self.values = part, values

    def setup(self, trainer, model, stage):
        targets = [getattr(live_configs(trainer, model), self.part)]
        for target in targets + [model.__io__.config] * (self.part == "config"):
            for name, value in self.values.items():
                setattr(target, name, value)
        if self.part == "optimizer":
            targets[0].__post_init__()  # it derives the flag that Adam reads


class GatherWholeModel(Callback):
    def on_train_end(self, trainer, model):
        trainer.strategy.megatron_parallel.force_param_sync()


class NoSchedulePlans(Callback):
    def setup(self, trainer, model, stage):
        expert_overlap.switch = lambda chunks, on: None


class LoseLayers(Callback):
    def setup(self, trainer, model, stage):
        count = transformer_block.get_num_layers_to_build
        transformer_block.get_num_layers_to_build = lambda *args: count(*args) - 1


class AddUnusedWeight(Callback):
    def setup(self, trainer, model, stage):
        configure = model.configure_model

        def with_one_more(*args, **kwargs):
            configure(*args, **kwargs)
            model.module.spare = torch.nn.Parameter(torch.ones(8, device="cuda"))

        model.configure_model = with_one_more


class CallMissingKernel(Callback):
    """And swallows the exception, as libraries do that have a fallback."""

    def on_train_start(self, trainer, model):
        import transformer_engine_torch as native

        try:
            native.swiglu()
        except Exception:
            print("falling back")


class FillMemory(Callback):
    def on_train_start(self, trainer, model):
        self.held = [b"x" * 10**8 for _ in range(100)]


class RunWholeSteps(Callback):
    def on_train_start(self, trainer, model):
        del trainer.strategy.data_sampler.on_megatron_step_start


class WriteSettings(Callback):
    """Not a saboteur: writes the live value of each (part, name) to a file."""

    def __init__(self, names, path):
        self.names, self.path = names, path

    def on_train_end(self, trainer, model):
        parts = live_configs(trainer, model)
        values = {f"{part}.{name}": shown(get(getattr(parts, part), name)) for part, name in self.names}
        Path(self.path).write_text(json.dumps(values))


def shown(value):
    return getattr(value, "__qualname__", str(value))


class CountGathers(Callback):
    """Not a saboteur: fails unless every bucket's weights have been gathered when validation starts."""

    def on_validation_batch_start(self, trainer, *_):
        groups = [group for chunk in trainer.strategy.megatron_parallel for group in chunk.module.bucket_groups]
        assert trainer.sanity_checking or all(group.param_gather_dispatched for group in groups), "stale weights"


class KeepsGroups(Callback):
    """Not a saboteur: fails if our callback's teardown has destroyed a process group."""

    def on_train_end(self, trainer, model):
        self.before = len(torch.distributed.distributed_c10d._world.pg_map)

    def teardown(self, trainer, model, stage):
        assert len(torch.distributed.distributed_c10d._world.pg_map) == self.before, "a group was destroyed"


class KeepQuantisedWeights(Callback):
    """Has our callback skip what it does before the first step."""

    def on_train_start(self, trainer, _):
        for callback in trainer.callbacks:
            if hasattr(callback, "_has_stepped"):
                callback._has_stepped = True
