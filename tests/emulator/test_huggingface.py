"""From Hugging Face's weights through training and back, with transformers as the judge of each step."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from megatron.core import parallel_state
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nemo_overlap.cli.main import main as nemo_overlap
from nemo_overlap.node.run_record import read_record
from nemo_overlap.recipes import hf_model_perf
from nemo_overlap.recipes.huggingface import recipe_for_model
from tests.support.commands import ROOT
from tests.support.emulated import in_own_process
from tests.support.hf_models import FAMILIES, SMALL
from tests.support.training import train

pytestmark = pytest.mark.ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    tokenizer, prefix = AutoTokenizer.from_pretrained(SMOL), tmp_path_factory.mktemp("data") / "text"
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    tokens = tokenizer.encode((ROOT / "README.md").read_text())
    builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    return prefix


class KeepFirstBatch(Callback):
    """Writes the samples of the first step, as the first stage's ranks get them."""

    def __init__(self, folder):
        self.folder = folder

    def setup(self, trainer, model, stage):
        data_step = model.data_step

        def keeping(batches):
            batch = next(batches)
            sample = batch[0] if isinstance(batch, tuple) else batch
            if trainer.global_step == 0 and parallel_state.is_pipeline_first_stage():
                rows = torch.cat([sample["tokens"], sample["labels"][:, -1:]], dim=1).tolist()
                with (self.folder / "samples").open("a") as file:
                    file.write("".join(" ".join(map(str, row)) + "\n" for row in rows))
            return data_step(iter([batch]))

        model.data_step = keeping


def trained(folder, **keys):
    return train(hf_model_perf, lambda r: r.trainer.callbacks.append(KeepFirstBatch(folder)), rehearse=False, **keys)


def loss_in_transformers(model, folder):
    samples = torch.tensor([list(map(int, line.split())) for line in (folder / "samples").read_text().splitlines()])
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(samples, labels=samples).loss.item()


def convert(*words):
    return in_own_process(nemo_overlap, list(map(str, words)))


def test_a_real_model_is_imported_trained_on_uneven_stages_and_exported(text, tmp_path):
    command = [sys.executable, "-c", "from nemo_overlap.cli.main import main; raise SystemExit(main())"]
    subprocess.run([*command, "import", SMOL, tmp_path / "imported"], check=True)
    keys = dict(model=SMOL, emulate=True, restore_from=tmp_path / "imported", data_path=text, lr=1e-4)
    keys |= dict(seq_length=64, global_batch_size=4, max_steps=2)

    run = in_own_process(
        trained, tmp_path, pp=2, pipeline_split="Et*18|t*12L", num_gpus_per_node=4, dir=tmp_path, **keys
    )
    assert [rank["layers"] for rank in run.ranks] == [[18], [18], [12], [12]]
    before = loss_in_transformers(SMOL, tmp_path)
    print(f"First loss {run.losses[0]:.4f}, and in transformers {before:.4f}")
    assert run.losses[0] == pytest.approx(before, rel=0.01)
    assert run.issued["asynchronous gradient reduce-scatters"] and run.issued["asynchronous parameter all-gathers"]
    assert read_record(tmp_path / "hf_model_perf")["hf_config"]["num_hidden_layers"] == 30

    [last] = tmp_path.glob("hf_model_perf/checkpoints/*-last")
    assert convert("export", last, tmp_path / "exported") == 0
    assert loss_in_transformers(tmp_path / "exported", tmp_path) < 0.95 * before  # it has seen those samples
    assert AutoConfig.from_pretrained(tmp_path / "exported").max_position_embeddings == 8192


def saved_model(folder, family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL | FAMILIES[family]), dtype=torch.bfloat16)
    for weight in model.parameters():  # so that no norm or bias has its neutral value
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_computes_what_transformers_does(family, text, tmp_path):
    source = saved_model(tmp_path / "source", family)
    assert convert("import", source, tmp_path / "imported") == 0
    keys = dict(model=source, emulate=True, restore_from=tmp_path / "imported", data_path=text, dir=tmp_path)
    run = in_own_process(trained, tmp_path, seq_length=64, max_steps=1, lr=1e-9, **keys)
    expected = loss_in_transformers(source, tmp_path)
    assert run.losses[0] == pytest.approx(expected, rel=3e-3)

    [last] = tmp_path.glob("hf_model_perf/checkpoints/*-last")
    assert not list(last.rglob("*.safetensors"))  # which lie beside the tokenizer
    assert convert("export", last, tmp_path / "exported") == 0
    assert loss_in_transformers(tmp_path / "exported", tmp_path) == pytest.approx(expected, rel=1e-4)
    assert recipe_for_model(tmp_path / "exported").model == recipe_for_model(source).model


def test_weights_that_do_not_match_their_config_are_refused_and_nothing_is_left(tmp_path, capfd):
    source = saved_model(tmp_path / "source", "qwen2")
    config = source / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false'))
    assert convert("import", source, tmp_path / "imported") == 2
    assert "lack 1 tensors, such as lm_head.weight" in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_the_config_that_is_named_counts_and_not_the_one_beside_the_weights(tmp_path, capfd):
    source = saved_model(tmp_path / "source", "mistral")
    fewer_layers = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 1}
    (source / "mine.json").write_text(json.dumps(fewer_layers))
    assert convert("import", source / "mine.json", tmp_path / "imported") == 2
    assert "have no place for 9 tensors" in capfd.readouterr().err


def test_a_config_with_a_byte_order_mark_imports_and_damaged_weights_do_not_export(tmp_path, capfd):
    config = saved_model(tmp_path / "source", "linear") / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert convert("import", config, tmp_path / "imported") == 0
    description = tmp_path / "imported/weights/.metadata"
    whole, metadata = description.read_bytes(), pickle.loads(description.read_bytes())
    del metadata.state_dict_metadata["module.decoder.final_layernorm.weight"]
    description.write_bytes(pickle.dumps(metadata))
    assert convert("export", tmp_path / "imported", tmp_path / "exported") == 2
    assert "1 are missing, such as module.decoder.final_layernorm.weight" in capfd.readouterr().err

    description.write_bytes(whole)
    for shard in tmp_path.glob("imported/weights/*.distcp"):
        shard.write_bytes(shard.read_bytes()[:100])
    assert convert("export", tmp_path / "imported", tmp_path / "exported") == 2
    assert "cannot be read" in capfd.readouterr().err
    assert not (tmp_path / "exported").exists()


def test_a_folder_with_files_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert nemo_overlap(["import", SMOL, str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err
