"""Trains a rehearsal in forked ranks, and brings back what each of them saw."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fiddle as fdl
import nemo_run as run
from lightning.pytorch.callbacks import Callback

from nemo_overlap.rehearsal import stand_in

STEPS = 6
NO_OVERLAP = dict(overlap_grad_reduce=False, overlap_p2p_comm=False, defer_embedding_wgrad_compute=False)


class Recorder(Callback):
    def __init__(self, folder):
        self.folder = folder
        self.seen = {"losses": [], "norms": []}

    def on_train_batch_end(self, trainer, *_):
        self.seen["losses"].append(float(trainer.callback_metrics["reduced_train_loss"]))
        self.seen["norms"].append(float(trainer.callback_metrics["grad_norm"]))

    def on_train_end(self, trainer, model):
        chunks = list(trainer.strategy.megatron_parallel)
        self.seen |= {
            "issued": stand_in.issued,
            "buckets": [len(chunk.module.bucket_groups) for chunk in chunks],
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
    def issued(self):
        return sum((Counter(rank["issued"]) for rank in self.ranks), Counter())


def train(factory, edit=None, **keys):
    with tempfile.TemporaryDirectory() as folder:
        recipe = factory(**{"rehearse": True, "max_steps": STEPS, "dir": folder} | keys)
        recipe.trainer.callbacks.append(run.Config(Recorder, folder))
        if edit:
            edit(recipe)
        fdl.build(recipe)()
        return Run([json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))])
