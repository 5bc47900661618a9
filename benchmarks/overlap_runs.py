"""One short training run of a benchmark: the real NeMo and Megatron, on forked CPU ranks."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import fiddle as fdl
import nemo_run as run
from lightning.pytorch.callbacks import Callback
from nemo.collections import llm  # noqa: F401 (imported first, the stock callback leaves it half loaded)
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from benchmarks.cpu_streams import StreamsAsThreads
from benchmarks.paced import Paced
from nemo_overlap import CommOverlapCallback, check, recipes
from nemo_overlap.graph.apply import apply_plan
from nemo_overlap.mcore.access import is_a
from nemo_overlap.run_files import OUTCOME_FILE
from nemo_overlap.training.throughput import Throughput

WARMUP_STEPS = 1


class Run(NamedTuple):
    step_s: float  # the median
    losses: list[float]
    settings: str


class Witness(Callback):
    def __init__(self, folder):
        self.folder, self.losses = folder, []

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(float(trainer.callback_metrics["reduced_train_loss"]))

    def on_train_end(self, trainer, _):
        if trainer.is_global_zero:
            seen = [self.losses, trainer.strategy.ddp_config.bucket_size]
            Path(self.folder, "witness.json").write_text(json.dumps(seen))


def recipe_of(scenario, **keys):
    recipe = getattr(recipes, scenario.recipe)(rehearse=True, link_gbps=scenario.link_gbps, **keys)
    fdl.assign(recipe.model.config, **scenario.model)
    if scenario.compute_s:
        recipe.trainer.callbacks.append(run.Config(Paced, scenario.compute_s / _products(check(recipe).job)))
    return recipe


def train(scenario, stock=None):
    """With our callback and our keys; or with NeMo's callback, given the arguments in `stock`."""
    with tempfile.TemporaryDirectory() as folder:
        keys = scenario.keys | (scenario.ours if stock is None else {})
        recipe = recipe_of(scenario, dir=folder, max_steps=WARMUP_STEPS + scenario.steps, lr=1e-3, **keys)
        apply_plan(recipe, plan := check(recipe))  # as the plugin would, now that the model has changed
        callbacks = [each for each in recipe.trainer.callbacks if not is_a(each, Throughput)]
        if stock is not None:
            nemos = run.Config(MegatronCommOverlapCallback, **stock)
            callbacks = [nemos if is_a(each, CommOverlapCallback) else each for each in callbacks]
        if plan.overlap.ep_overlap:
            callbacks.append(run.Config(StreamsAsThreads))
        recipe.trainer.callbacks = [*callbacks, run.Config(Throughput, WARMUP_STEPS), run.Config(Witness, folder)]
        with _quiet():
            fdl.build(recipe)()
        outcome = json.loads(next(Path(folder).rglob(OUTCOME_FILE)).read_text())
        losses, bucket_size = json.loads(Path(folder, "witness.json").read_text())
    settings = f"{plan.layout}, split {plan.layout.pipeline_split}, bucket {bucket_size}"
    return Run(statistics.median(outcome["recent_steps_s"]), losses, settings)


def _products(job):
    """Counts a rank's mean share of the multiplications by a weight, in a step's three passes."""
    model = job.model
    weights = model.layer_parameters(model.experts_per_token) + model.vocab * model.hidden
    return 3 * weights * job.global_batch_size * job.seq_length / job.gpus


@contextlib.contextmanager
def _quiet():
    """Holds back what the ranks print, unless the run fails."""
    streams = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with tempfile.TemporaryFile("w+") as log:
        for stream in streams:
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
        try:
            yield
        except Exception as failure:
            log.seek(0)
            raise RuntimeError(f"The run failed:\n{log.read()}") from failure
        finally:
            for stream, original in streams.items():
                stream.flush()
                os.dup2(original, stream.fileno())
                os.close(original)
