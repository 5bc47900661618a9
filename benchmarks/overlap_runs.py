"""One short training run of the overlap benchmark: the real NeMo and Megatron, on two forked CPU ranks."""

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

from nemo_overlap import CommOverlapCallback
from nemo_overlap.recipes import llama3_8b_perf
from nemo_overlap.run_files import OUTCOME_FILE
from nemo_overlap.training.access import is_a
from nemo_overlap.training.throughput import Throughput

WARMUP_STEPS = 1
NO_OVERLAP = dict(overlap_grad_reduce=False, overlap_param_gather=False, overlap_p2p_comm=False)


class Run(NamedTuple):
    step_s: float  # the median
    losses: list[float]
    bucket_size: int | None


class Witness(Callback):
    def __init__(self, folder):
        self.folder, self.losses = folder, []

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(float(trainer.callback_metrics["reduced_train_loss"]))

    def on_train_end(self, trainer, _):
        if trainer.is_global_zero:
            seen = [self.losses, trainer.strategy.ddp_config.bucket_size]
            Path(self.folder, "witness.json").write_text(json.dumps(seen))


def train(scenario, stock=None):
    """With our callback, given only the link's rate; or with NeMo's, given the arguments in `stock`."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = llama3_8b_perf(
            rehearse=True,
            dir=folder,
            max_steps=WARMUP_STEPS + scenario.steps,
            lr=1e-3,
            link_gbps=scenario.link_gbps,
            **scenario.keys,
        )
        fdl.assign(recipe.model.config, **scenario.model)
        callbacks = [each for each in recipe.trainer.callbacks if not is_a(each, Throughput)]
        if stock is not None:
            nemos = run.Config(MegatronCommOverlapCallback, **stock)
            callbacks = [nemos if is_a(each, CommOverlapCallback) else each for each in callbacks]
        recipe.trainer.callbacks = [*callbacks, run.Config(Throughput, WARMUP_STEPS), run.Config(Witness, folder)]
        with _quiet():
            fdl.build(recipe)()
        outcome = json.loads(next(Path(folder).rglob(OUTCOME_FILE)).read_text())
        losses, bucket_size = json.loads(Path(folder, "witness.json").read_text())
    return Run(statistics.median(outcome["recent_steps_s"]), losses, bucket_size)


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
