"""What `read_blend` returns, in NeMo's own data module and Megatron's own datasets."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm import PreTrainingDataModule

from nemo_overlap.plan.blend import read_blend

TOKEN_OF = {"001": 1, "1": 2, "held_out": 3}  # each dataset repeats one token
STEPS, BATCH = 25, 4


@pytest.fixture
def data_module(tmp_path):
    for name, token in TOKEN_OF.items():
        builder = IndexedDatasetBuilder(f"{tmp_path}/{name}.bin")
        for _ in range(100):
            builder.add_document(torch.full([16], token), [16])
        builder.finalize(f"{tmp_path}/{name}.idx")

    def make(name, content):
        (tmp_path / name).write_text(content)
        paths = read_blend(str(tmp_path / name))
        return PreTrainingDataModule(paths, seq_length=8, tokenizer=NullTokenizer(9), global_batch_size=BATCH)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield make
    dist.destroy_process_group()


def tokens_in(samples, count):
    return Counter(int(samples[index]["tokens"][0]) for index in range(count))


@pytest.mark.parametrize(
    ("name", "content", "trained", "validated"),
    [
        ("b.txt", "7000000000 001\n3000000000 1\n0 held_out", {1: 70, 2: 30}, {1, 2}),
        ("b.yaml", "[./001, ./1]", {1: 50, 2: 50}, {1, 2}),
        ("b.json", '{"train": [0.7, "001", 0.3, "1"], "valid": "1 held_out", "test": "held_out"}', {1: 70, 2: 30}, {3}),
    ],
)
def test_the_samples_come_in_the_blends_proportions(data_module, name, content, trained, validated):
    data = data_module(name, content)
    data.build(STEPS, STEPS, 2, 2)
    assert tokens_in(data._train_ds, STEPS * BATCH) == trained
    assert set(tokens_in(data._validation_ds, BATCH)) == validated


def test_the_warnings_about_nemo_still_hold(data_module):
    with pytest.raises(FileNotFoundError, match="s3:/bucket/web"):
        data_module("b.txt", "1 s3://bucket/web")
    unweighted = data_module("b.txt", "./001 ./1")
    unweighted.build(1000, 1000, 2, 2)
    assert len(unweighted._train_ds) < 1000 * BATCH
