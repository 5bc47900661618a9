"""Training on two GPUs, with and without each overlap."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from nemo_overlap.node.torchrun import torchrun_options
from tests.support.commands import BIN, command

pytestmark = pytest.mark.gpu

SMALL = dict(num_nodes=1, num_gpus_per_node=2, seq_length=2048, global_batch_size=8, micro_batch_size=1, max_steps=6)
PLAIN = dict(tp=1, pp=1, cp=1, fsdp=False, cuda_graphs=False, memory_check=False)


@pytest.fixture(autouse=True)
def _two_gpus_and_the_libraries():
    lacking = [name for name in ("nemo", "megatron", "transformer_engine") if not find_spec(name)]
    if not (BIN / "nemo-overlap").exists():
        lacking.append("this package installed")
    if torch.cuda.device_count() < 2:
        lacking.append("two GPUs")
    if lacking:
        pytest.skip(f"needs {', '.join(lacking)}")


def train(folder, **keys):
    words = [f"{key}={value}" for key, value in (SMALL | PLAIN | {"dir": folder} | keys).items()]
    ranks = [BIN / "python", *torchrun_options(2), Path(__file__).with_name("two_ranks.py")]
    done = command("nemo-overlap", "exec", "llama3_8b_perf", *words, "--", *ranks, folder / "result.json")
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "result.json").read_text())


def test_userbuffers_leave_the_loss_alone(tmp_path):
    on, off = train(tmp_path, tp=2, tp_comm_overlap=True, strict=True), train(tmp_path, tp=2, tp_comm_overlap=False)
    assert on["userbuffers"] >= 10
    assert off["userbuffers"] == 0
    assert on["losses"] == pytest.approx(off["losses"], rel=2e-3)


def test_data_parallel_overlap_leaves_the_loss_alone(tmp_path):
    on, off = train(tmp_path), train(tmp_path, overlap_grad_reduce=False)
    assert on["plan"]["settings"]["overlap_param_gather"]
    assert on["losses"] == pytest.approx(off["losses"], rel=2e-3)


def test_our_attention_gives_the_loss_of_transformer_engines(tmp_path):
    ours = train(tmp_path, cp=2, cp_algorithm="ring", cp_send_recv_overlap=True, strict=True)
    assert "cp-own-attention" in [finding["code"] for finding in ours["plan"]["findings"]]
    assert ours["losses"] == pytest.approx(train(tmp_path, cp=2, cp_algorithm="ring")["losses"], rel=2e-3)
