"""Run under torchrun by the tests beside it: trains a shallow Llama on two GPUs, and writes down its losses."""

import json
import sys
from pathlib import Path

import fiddle as fdl
from lightning.pytorch.callbacks import LambdaCallback

from nemo_overlap import CommOverlapCallback
from nemo_overlap.recipes import llama3_8b_perf

losses = []


def note_loss(trainer, *_):
    losses.append(float(trainer.callback_metrics["reduced_train_loss"]))


def write(trainer, _):
    from transformer_engine.pytorch.module import base

    [plan] = [callback.plan for callback in trainer.callbacks if isinstance(callback, CommOverlapCallback)]
    if trainer.is_global_zero:
        result = {"losses": losses, "plan": plan.to_dict(), "userbuffers": len(base._ub_communicators or ())}
        Path(sys.argv[1]).write_text(json.dumps(result))


recipe = llama3_8b_perf()  # `nemo-overlap exec` supplies the keys
recipe.model.config.num_layers = 4
recipe.trainer.callbacks.append(LambdaCallback(on_train_batch_end=note_loss, on_train_end=write))
fdl.build(recipe)()
