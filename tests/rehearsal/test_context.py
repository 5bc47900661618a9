"""Context parallelism changes where tokens are, and must not change the training. Real NeMo and Megatron."""

import json
from pathlib import Path

import nemo_run as run
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from nemo import lightning as nl

from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.training.context import groups
from tests.support.training import train

pytestmark = pytest.mark.ranks

STEPS = 3


class Witness(Callback):
    """What rank 0 ran with, and what was left of it."""

    def __init__(self, file):
        self.file, self.seen = file, {}

    def on_train_end(self, trainer, model):
        chunks, own = list(trainer.strategy.megatron_parallel), groups.current()
        cores = [
            module for chunk in chunks for name, module in chunk.named_modules() if name.endswith("core_attention")
        ]
        saved = model.__io__.config.__arguments__
        self.seen = {
            "context": own.context.values(),
            "attention": sorted({type(module).__name__ for module in cores}),
            "chunks": [
                [chunk.config.cp_comm_type, chunk.config.hierarchical_context_parallel_sizes] for chunk in chunks
            ],
            "saved": sorted(saved.keys() & {"cp_comm_type", "hierarchical_context_parallel_sizes"}),
        }

    def teardown(self, trainer, model, stage):
        names = {group.group_desc for group in dist.distributed_c10d._world.pg_map}
        self.seen["left"] = [sorted(names & set(groups.NCCL_NAMES)), model.config.cp_comm_type]
        if trainer.is_global_zero:
            Path(self.file).write_text(json.dumps(self.seen))


def witnessed(folder, **keys):
    def watch(recipe):
        recipe.trainer.callbacks.append(run.Config(Witness, str(folder / "seen")))

    return train(llama3_70b_perf, watch, max_steps=STEPS, **keys), json.loads((folder / "seen").read_text())


def assert_same_training(one, other):
    assert len(one.losses) == STEPS
    assert one.losses == pytest.approx(other.losses, rel=1e-5)
    assert one.norms == pytest.approx(other.norms, rel=1e-4)


@pytest.fixture(scope="module")
def one_rank():
    return train(llama3_70b_perf, num_gpus_per_node=1, max_steps=STEPS)


@pytest.mark.parametrize(
    ("keys", "algorithm", "chunks"),
    [
        (dict(cp=2), "ring", [["p2p", None]] * 2),  # beside an interleaved pipeline
        (dict(cp=4), "ring", [["p2p", None]]),
        (dict(cp=2, pp=1, cp_algorithm="ulysses", recompute="selective"), "ulysses", [["a2a", None]]),  # beside DP 2
        (dict(cp=4, cp_algorithm="hybrid"), "hybrid", [["a2a+p2p", [2, 2]]]),
        (dict(cp=4, cp_algorithm="double_ring", cp_send_recv_overlap=True), "double_ring", [["p2p", None]]),
    ],
)
def test_the_losses_are_those_of_one_rank(one_rank, tmp_path, keys, algorithm, chunks):
    spread, seen = witnessed(tmp_path, **keys)
    assert_same_training(spread, one_rank)
    assert seen["context"]["cp_algorithm"] == algorithm
    assert seen["context"]["cp_send_recv_overlap"] == ("cp_send_recv_overlap" in keys)
    assert seen["attention"] == ["ContextParallelAttention"]
    assert seen["chunks"] == chunks
    assert seen["saved"] == []  # without our groups, a2a+p2p would attend to the local shard only
    assert seen["left"] == [[], None]


def test_beside_tensor_parallelism():
    spread, whole = (train(llama3_70b_perf, tp=2, pp=1, cp=cp, max_steps=STEPS) for cp in (2, 1))
    assert_same_training(spread, whole)


def test_a_trained_model_is_validated_on_the_next_stages_groups(tmp_path, monkeypatch):
    fit = nl.Trainer.fit

    def fit_then_validate(trainer, model, data):
        fit(trainer, model, data)
        trainer.limit_val_batches = 1
        (metrics,) = trainer.validate(model, data, verbose=False)
        if trainer.is_global_zero:
            (tmp_path / str(trainer.world_size)).write_text(str(metrics["val_loss"]))

    monkeypatch.setattr(nl.Trainer, "fit", fit_then_validate)
    train(llama3_70b_perf, max_steps=STEPS, num_gpus_per_node=1)
    train(llama3_70b_perf, max_steps=STEPS, cp=4, ulysses=2, cp_send_recv_overlap=True)
    whole, spread = (float((tmp_path / ranks).read_text()) for ranks in "14")
    assert spread == pytest.approx(whole, rel=1e-5)
