"""A config of the user's trains with the callbacks that `with_overlap` returns."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from megatron.bridge.training.comm_overlap import CommOverlapConfig
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from nemo_overlap.bridge import on_cpu, with_overlap
from nemo_overlap.bridge.data_helpers import use_prebuilt_helpers
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.rehearsal.forking import become_rank, run_forked
from nemo_overlap.status.reading import read_status
from tests.bridge.own_config import PIPELINE, own_config
from tests.bridge.training import Recorder


def norms_of(config, ranks, keys=None):
    """Without `keys` it is a stock run."""

    def as_rank(rank, folder):
        become_rank(rank)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        ours = [] if keys is None else with_overlap(config, gpu="h100", num_nodes=1, num_gpus_per_node=ranks, **keys)
        use_prebuilt_helpers()
        on_cpu.become_cpu_rank(600, dist.FileStore(str(folder / "store"), ranks))
        pretrain(config, forward_step, callbacks=[*ours, Recorder(folder / "seen.json")])
        dist.barrier()

    on_cpu.shrink(config, RunOptions())
    with tempfile.TemporaryDirectory() as folder:
        run_forked([partial(as_rank, rank, Path(folder)) for rank in range(ranks)])
        return json.loads(Path(folder, "seen.json").read_text())["norms"]


def test_it_trains_with_deferral_as_stock_bridge_does_without():
    off = CommOverlapConfig(tp_comm_overlap=False, overlap_grad_reduce=False, overlap_param_gather=False)
    on = CommOverlapConfig(tp_comm_overlap=False, defer_embedding_wgrad_compute=True, wgrad_deferral_limit=3)
    stock = norms_of(own_config(comm_overlap=off, steps=3, **PIPELINE), 4)
    assert norms_of(own_config(comm_overlap=on, steps=3, **PIPELINE), 4, {}) == pytest.approx(stock, rel=1e-4)


def test_it_resumes_into_another_folder_with_the_buckets_that_it_had(tmp_path):
    def saving(steps, load, save):
        config = own_config(steps=steps)
        vars(config.checkpoint).update(load=str(tmp_path / load), save=str(tmp_path / save), save_interval=2)
        config.checkpoint.async_save = False
        return config

    assert len(norms_of(saving(2, "a", "a"), 2, dict(bucket_size=5000))) == 2
    assert len(norms_of(saving(3, "a", "b"), 2, {})) == 1
    assert read_status(tmp_path / "a").checkpoints == [2]
