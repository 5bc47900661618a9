"""Trains a rehearsal with Bridge in forked ranks, and brings back what the last of them saw."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from nemo_overlap.bridge.job import describe_words
from nemo_overlap.bridge.train import Training
from nemo_overlap.emulator.device import issued
from nemo_overlap.node.boot import inspect_node
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import raise_errors
from nemo_overlap.plan.records.pins import Pins

STEPS = 6
NO_OVERLAP = dict(overlap_grad_reduce=False, overlap_p2p_comm=False, defer_embedding_wgrad_compute=False)


class Recorder(Callback):
    def __init__(self, path):
        self.path, self.seen = path, {"losses": [], "norms": []}

    def on_train_step_end(self, context):
        if dist.get_rank() == dist.get_world_size() - 1:
            self.seen["losses"].append(float(context.loss_dict["lm loss"]))
            self.seen["norms"].append(float(context.grad_norm))
            self.path.write_text(json.dumps(self.seen | {"issued": issued}))


def training_of(recipe, **keys):
    job, request = describe_words([recipe, *(f"{name}={value}" for name, value in keys.items())], Pins())
    node = inspect_node(Task(job, request, keys=request.pins.by_name))
    raise_errors((plan := node.booted_plan()).findings)
    return Training(node, plan)


def train(recipe, edit=None, callbacks=(), **keys):
    with tempfile.TemporaryDirectory() as folder:
        training = training_of(recipe, **{"rehearse": True, "max_steps": STEPS, "dir": folder} | keys)
        if edit:
            edit(training.config)
        training.run(Recorder(seen := Path(folder, "seen.json")), *callbacks)
        return SimpleNamespace(**json.loads(seen.read_text()), plan=training.plan)


def data_of_one_token(folder):
    words = {f"w{number}": number for number in range(64)}
    model = Tokenizer(models.WordLevel(words, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=model, eos_token="w1").save_pretrained(folder / "tokenizer")
    builder = IndexedDatasetBuilder(f"{folder}/text.bin")
    for _ in range(200):
        builder.add_document(torch.full([100], 7), [100])
    builder.finalize(f"{folder}/text.idx")
    return dict(data_path=folder / "text", tokenizer=folder / "tokenizer")
