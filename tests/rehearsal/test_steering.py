"""A run that is resumed with other keys, on real CPU ranks."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from nemo.lightning import io
from wandb.proto.wandb_internal_pb2 import Record

from nemo_overlap import JobError
from nemo_overlap.recipes import llama3_8b_perf, llama3_70b_perf
from nemo_overlap.rehearsal.forking import run_forked
from nemo_overlap.run_files import RECORD_FILE
from tests.support.training import adding, on_node, run_recipe, submitted

pytestmark = pytest.mark.ranks

FAILED = "of the rehearsal ended with status"
KEYS = dict(rehearse=True, num_gpus_per_node=2, pp=1, save_every=4)


def stop_after_four(trainer, *_):
    trainer.should_stop = trainer.global_step == 4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    recipe = llama3_70b_perf(dir=folder, max_steps=8, warmup_steps=2, seed=7, **KEYS)
    adding(on_train_batch_end=stop_after_four)(recipe)
    assert run_recipe(recipe).rates == pytest.approx([0.01 / 3, 0.02 / 3, 0.01, cosine(3, 8)])
    return folder


@pytest.fixture
def half(original, tmp_path):
    """The `dir` of a run that has stopped after four of its eight steps."""
    return shutil.copytree(original, tmp_path / "runs", symlinks=True)


def cosine(step, steps, lr=0.01, warmup=2):
    return lr / 10 + 0.9 * lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def record_of(folder):
    return json.loads((folder / "llama3_70b_perf" / RECORD_FILE).read_text())


def kept_files(folder):
    run = folder / "llama3_70b_perf"
    return {path: path.read_bytes() for path in (run / RECORD_FILE, *run.glob("checkpoints/**/*")) if path.is_file()}


def test_with_no_keys_it_keeps_its_schedule_and_says_nothing(half, monkeypatch, output):
    resumed = submitted(llama3_70b_perf(dir=half, **KEYS), monkeypatch)
    assert resumed.rates == pytest.approx([cosine(step, 8) for step in range(4, 8)])
    assert "-changed]" not in output()
    assert [entry["step"] for entry in record_of(half)["history"]] == [0]


def test_a_new_rate_length_and_decay_take_effect_and_are_recorded(half, monkeypatch, output):
    resumed = submitted(llama3_70b_perf(dir=half, lr=1e-4, max_steps=7, weight_decay=0.02, **KEYS), monkeypatch)
    assert resumed.rates == pytest.approx([cosine(step, 7, lr=1e-4) for step in range(4, 7)])
    assert resumed.ranks[1]["decays"] == [0, 0.02]  # norms have none
    said = output()
    assert "before: lr=0.01 min_lr=0.001 warmup_steps=2 max_steps=8 lr_schedule=cosine weight_decay=0.1" in said
    assert "now:    lr=0.0001 min_lr=1e-05 warmup_steps=2 max_steps=7 lr_schedule=cosine weight_decay=0.02" in said

    record = record_of(half)
    assert (record["mathematics"]["lr"], record["mathematics"]["max_steps"]) == (1e-4, 7)
    _, entry = record["history"]
    assert (entry["step"], entry["tokens"]) == (4, 4 * 16 * 32)
    assert entry["changes"] == dict(
        lr=[0.01, 1e-4], min_lr=[0.001, pytest.approx(1e-5)], max_steps=[8, 7], weight_decay=[0.1, 0.02]
    )


def test_another_shape_and_a_token_budget_at_a_smaller_batch(half, monkeypatch):
    budget = 4 * 16 * 32 + 2 * 8 * 32
    recipe = llama3_70b_perf(dir=half, lr_schedule="wsd", tokens=budget, global_batch_size=8, **KEYS)
    assert submitted(recipe, monkeypatch).rates == pytest.approx([0.01, 0.01])

    def load_without_this_package():
        for name in [name for name in sys.modules if name.startswith("nemo_overlap")]:
            sys.modules[name] = None
        io.load_context(half / "llama3_70b_perf/checkpoints/step=6", subpath="model")

    run_forked([load_without_this_package])
    extended = submitted(llama3_70b_perf(dir=half, lr_schedule="cosine", max_steps=8, **KEYS), monkeypatch)
    assert extended.rates == pytest.approx([cosine(6, 8), cosine(7, 8)])
    assert [(each["step"], each["samples"]) for each in record_of(half)["history"]] == [(0, 0), (4, 64), (6, 80)]


def test_overrides_are_applied_and_warned_of_even_without_the_plugin(half, output):
    recipe = llama3_70b_perf(dir=half, max_steps=8, **KEYS)
    recipe.optim.config.lr, recipe.optim.config.adam_beta2, recipe.optim.config.clip_grad = 0.02, 0.9, 0.5
    assert run_recipe(recipe).rates[0] == pytest.approx(0.001 + 0.019 * 0.75)
    said = output()
    assert "The run had seed=7, and continues with 1234" in said
    assert "The run had optim.config.clip_grad=1.0, and continues with 0.5" in said
    assert record_of(half)["history"][-1]["changes"]["adam_beta2"] == [0.95, 0.9]


def test_what_a_record_of_the_first_release_lacks_stays_as_the_checkpoint_has_it(half, monkeypatch):
    record = record_of(half)
    stored = json.loads((Path(__file__).parents[1] / "stored/format_1" / RECORD_FILE).read_text())
    old = {name: record[name] for name in stored} | {"format": 1}
    old["mathematics"] = {name: record["mathematics"][name] for name in stored["mathematics"]}
    (half / "llama3_70b_perf" / RECORD_FILE).write_text(json.dumps(old))
    resumed = submitted(llama3_70b_perf(dir=half, **KEYS), monkeypatch)
    assert resumed.rates == pytest.approx([cosine(step, 8) for step in range(4, 8)])
    assert (record_of(half)["format"], record_of(half)["mathematics"]["warmup_steps"]) == (2, 2)


def test_another_model_is_refused_and_nothing_is_touched(half, monkeypatch, output):
    before = kept_files(half)
    wider = llama3_70b_perf(dir=half, **KEYS)
    wider.model.config.ffn_hidden_size = 512
    with pytest.raises(RuntimeError, match=rf"{FAILED}.*\nerror \[another-run\]"):  # where the status looks
        run_recipe(wider)
    assert "another model: it has ffn 256, not 512" in output()
    with pytest.raises(
        JobError, match="holds a rehearsal of llama3_70b_perf, and this job is a rehearsal of llama3_8b"
    ):
        on_node(llama3_8b_perf(dir=half, name="llama3_70b_perf", **KEYS), monkeypatch)
    assert kept_files(half) == before


def test_a_job_that_dies_before_its_first_step_leaves_the_record(half):
    before = kept_files(half)
    recipe = llama3_70b_perf(dir=half, lr=1e-4, **KEYS)
    adding(on_train_batch_start=lambda *_: torch.empty(-1))(recipe)
    with pytest.raises(RuntimeError, match=FAILED):
        run_recipe(recipe)
    assert kept_files(half) == before


def wandb_records(folder):
    """Reads W&B's offline log: a header, then blocks of 32 KiB with records that may span them."""
    [path] = folder.glob("*.wandb")
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def test_validation_and_the_plan_reach_one_wandb_run_across_jobs(half, monkeypatch, tmp_path, output):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (6, 10):
        recipe = llama3_70b_perf(dir=half, max_steps=steps, wandb_project="overlap", validate_every=3, **KEYS)
        recipe.trainer.log_every_n_steps = 1
        submitted(recipe, monkeypatch)
    assert [line.split()[1] for line in output().splitlines() if "validation loss" in line] == ["6/6", "9/10"]

    first, second = (list(wandb_records(each)) for each in sorted(half.glob("llama3_70b_perf/wandb/offline-run-*")))
    runs = {(each.run.project, each.run.display_name, each.run.run_id) for each in first + second if each.run.run_id}
    assert [run[:2] for run in runs] == [("overlap", "llama3_70b_perf")]
    logged = {item.key or item.nested_key[0] for each in second for item in each.history.item}
    assert {"reduced_train_loss", "val_loss", "lr"} <= logged
    config = {item.key: item.value_json for each in second for item in each.config.update}
    assert (config["max_steps"], config["seed"], config["dp"]) == ("10", "7", "2")
