"""A user's commands on one GPU, with the real Transformer Engine and NCCL, under NeMo or else Megatron-Bridge."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from nemo_overlap.node import history
from nemo_overlap.node.attempts import attempts_in
from nemo_overlap.plan.rules.variables import MARGINS
from nemo_overlap.versions import has_only_bridge
from tests.support.hf_models import saved_config

pytestmark = pytest.mark.gpu

LLAMA = dict(model_type="llama", vocab_size=32000, hidden_size=1024, intermediate_size=4096, num_hidden_layers=2)
LLAMA |= dict(num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=2048)
SMALL = dict(name="run", num_nodes=1, num_gpus_per_node=1, global_batch_size=4, micro_batch_size=2, max_steps=8)


@pytest.fixture(autouse=True)
def _the_libraries():
    if not (find_spec("megatron") and find_spec("transformer_engine") and shutil.which("nemo-overlap")):
        pytest.skip("needs NeMo or Megatron-Bridge, Transformer Engine, and this package's command on the PATH")
    if has_only_bridge() and not find_spec("fused_weight_gradient_mlp_cuda"):
        pytest.skip("Bridge needs Apex")


def run(folder, *command):
    """Returns the finished command, with both its streams in `stdout`."""
    return subprocess.run(map(str, command), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def words(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def train(folder, model=LLAMA, **keys):
    nemo, bridge = ["nemo", "llm", "pretrain", "-y", "--factory"], [sys.executable, "-m", "nemo_overlap.bridge"]
    keys = SMALL | {"model": saved_config(folder, model), "dir": folder} | keys
    return run(folder, *(bridge if has_only_bridge() else nemo), "hf_model_perf", *words(keys))


def ask(command, folder):
    return json.loads(subprocess.run(["nemo-overlap", command, folder / "run", "--json"], capture_output=True).stdout)


def newest_losses(folder):
    attempt, _ = next(attempts_in(folder / "run"))
    return {entry.step: entry.loss for entry in history.read(attempt.history) if not entry.saved}


def test_a_run_finishes_and_its_kernels_are_reported(tmp_path):
    done = train(tmp_path, profile_steps="5-6")
    assert done.returncode == 0, done.stdout
    status, [rank] = ask("status", tmp_path), ask("report", tmp_path)["ranks"]
    assert (status["state"], status["step"]) == ("finished", 8)
    assert (rank["device"], rank["steps"]) == ("gpu", 2)
    assert 0 < rank["compute_s"] < rank["span_s"]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_resumed_run_has_the_same_losses(tmp_path, precision):
    keys = dict(precision=precision, deterministic=True, save_every=4)
    done = train(tmp_path, **keys)
    assert done.returncode == 0, done.stdout
    straight = newest_losses(tmp_path)
    if has_only_bridge():
        shutil.rmtree(tmp_path / "run/checkpoints/iter_0000008")
    else:
        keys["resume_step"] = 4
    done = train(tmp_path, **keys)
    assert done.returncode == 0, done.stdout
    assert newest_losses(tmp_path) == {step: straight[step] for step in range(5, 9)}


def test_running_out_of_memory_is_named_as_the_cause(tmp_path):
    vocabulary, tokens = 2**18, 2048
    samples = torch.cuda.get_device_properties(0).total_memory // (2 * vocabulary * tokens) + 1  # the logits alone
    keys = dict(global_batch_size=samples, micro_batch_size=samples, tp=1, recompute="none", memory_check=False)
    done = train(tmp_path, LLAMA | {"vocab_size": vocabulary}, **keys)
    assert done.returncode == 1, done.stdout
    assert ask("status", tmp_path)["cause"]["kind"] == "out_of_memory", done.stdout


def test_a_tuning_compares_cuda_graphs_with_the_default(tmp_path):
    if has_only_bridge():
        pytest.skip("needs NeMo")
    # All else that the tuner would try is fixed, so that it takes few trials.
    fixed = dict(micro_batch_size=1, CUDA_DEVICE_MAX_CONNECTIONS=8) | dict.fromkeys(MARGINS, 16)
    keys = dict(model=saved_config(tmp_path, LLAMA), num_nodes=1, num_gpus_per_node=1, global_batch_size=16) | fixed
    out = tmp_path / "tuned.json"
    done = run(tmp_path, "nemo-overlap", "tune", "hf_model_perf", *words(keys), "--minutes", 30, "--out", out)
    assert done.returncode == 0, done.stdout
    [tuning] = json.loads(out.read_text())["tunings"]
    assert tuning["state"] == "finished"
    assert any(candidate["keys"].get("cuda_graphs") for candidate in tuning["candidates"])
    assert {trial["outcome"] for trial in tuning["trials"]} <= {"measured", "slow"}, done.stdout
