"""The samples that a run on real data gets after a resume."""

import json

import nemo_run as run
import numpy
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer

from nemo_overlap.node.run_record import read_record
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.training import adding, on_node, train

pytestmark = pytest.mark.ranks

ONE_PASS, TWO_PASSES = 4, 9  # steps of 16 samples, of which the training split has 89


@pytest.fixture
def job(tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "text.bin"), dtype=numpy.int32)
    for document in range(100):
        builder.add_document(torch.full([32], document), [32])
    builder.finalize(str(tmp_path / "text.idx"))

    def trained_on(max_steps, data_seed=None, **keys):
        """Returns the first document of each sample, step by step."""
        seen = tmp_path / "seen"
        seen.write_text("")

        def note(trainer, *_):
            samples = trainer.datamodule._train_ds
            step = [int(samples[16 * trainer.global_step + each]["tokens"][0]) for each in range(16)]
            seen.write_text(f"{seen.read_text()}{step}\n")

        def edit(recipe):
            adding(on_train_batch_start=note)(recipe)
            recipe.data.tokenizer = run.Config(NullTokenizer, vocab_size=255)
            if data_seed:
                recipe.data.seed = data_seed

        keys |= dict(data_path=tmp_path / "text", tokenizer="replaced", dir=tmp_path, num_gpus_per_node=1, keep_last=9)
        train(llama3_70b_perf, edit, max_steps=max_steps, save_every=2, **keys)
        return [json.loads(line) for line in seen.read_text().splitlines()]

    return trained_on


def test_a_shorter_run_keeps_its_order(job, output):
    planned = job(TWO_PASSES)
    assert job(ONE_PASS, resume_step=2) == planned[2:ONE_PASS]
    assert "data-reordered" not in output()


def test_a_longer_run_is_warned_only_if_its_order_changes(job, output):
    first = job(2)
    second = job(ONE_PASS)
    assert "data-reordered" not in output()
    assert job(TWO_PASSES, resume_step=2)[:2] != second != first
    assert "the run now takes 144 samples, and the order was drawn for 32" in output()
    job(TWO_PASSES + 1, data_seed=7)
    assert "the data's seed is 7, and was 1234" in output()


def test_undoing_the_change_and_going_back_brings_the_old_order_back(job, output):
    first = job(ONE_PASS)
    assert job(TWO_PASSES, resume_step=2)[:2] != first[2:]
    assert "data-reordered" in output()
    assert job(ONE_PASS, resume_step=2) == first[2:]
    assert "data-reordered" not in output()


def test_an_override_that_equals_the_default_seed_is_in_force_and_in_the_history(job, output, tmp_path):
    job(2, seed=7)
    job(ONE_PASS, data_seed=1234)
    assert "the data's seed is 1234, and was 7" in output()
    assert read_record(tmp_path / "llama3_70b_perf")["history"][-1]["changes"]["data.seed"] == [7, 1234]


@pytest.mark.parametrize(("override", "in_force"), [(None, 7), (1234, 1234)])
def test_the_data_gets_the_runs_seed_unless_it_has_its_own(job, tmp_path, monkeypatch, override, in_force):
    job(2, seed=7)
    keys = dict(data_path=tmp_path / "text", tokenizer="replaced", dir=tmp_path, num_gpus_per_node=1)
    recipe = llama3_70b_perf(rehearse=True, max_steps=ONE_PASS, **keys)
    if override:
        recipe.data.seed = override
    assert on_node(recipe, monkeypatch).data.seed == in_force
