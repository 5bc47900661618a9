import json
import os
import runpy
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_overlap.cli.main import main as nemo_overlap
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.rehearsal.data import CountingData
from nemo_overlap.rehearsal.forking import run_forked
from nemo_overlap.rehearsal.layers import cpu_layer_spec
from nemo_overlap.rehearsal.trainer import RehearsalTrainer
from nemo_overlap.training.seeding import Seeded
from tests.support.commands import ROOT
from tests.support.live import SmallGPT
from tests.support.training import run_recipe, submitted, train

pytestmark = pytest.mark.ranks

TOKENIZER = "openai-community/gpt2"


def example(name, *arguments, as_main=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.delenv("NEMO_EXPM_VERSION", raising=False)
        patch.setenv("PATH", os.defpath)  # as when the environment was never activated
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__" if as_main else name)


def test_stock_recipe(capsys):
    example("stock_recipe")
    before, after = capsys.readouterr().out.split("With overlap:")
    assert "error [deferral-not-exact]" in before
    assert "error [" not in after


def test_own_model(capsys):
    example("own_model")
    out = capsys.readouterr().out
    assert "tp_comm_overlap=True" in out
    assert "error [" not in out


def test_lightning_script(monkeypatch, output):
    """With the rehearsal's trainer and layers in place of two GPUs."""
    main = example("lightning_script", as_main=False)["main"]
    on_cpu = dict(
        transformer_layer_spec=partial(cpu_layer_spec, seed=1), use_cpu_initialization=True, masked_softmax_fusion=False
    )
    main.__globals__["llm"] = SimpleNamespace(
        GPTConfig=partial(SmallGPT, **on_cpu), GPTModel=llm.GPTModel, MockDataModule=CountingData
    )
    monkeypatch.setattr(nl, "MegatronStrategy", partial(nl.MegatronStrategy, process_group_backend="gloo"))
    monkeypatch.setattr(
        nl,
        "Trainer",
        lambda **arguments: RehearsalTrainer(
            **arguments | {"accelerator": "cpu", "callbacks": [*arguments["callbacks"], Seeded(1)]}
        ),
    )
    main(hidden=64, tokens=32)
    said = output()
    assert "iteration 9/9" in said
    assert "tp-overlap-needs-te" in said


@pytest.fixture(scope="module")
def on_text(tmp_path_factory):
    """The folder of a pipelined run on real text."""
    folder = tmp_path_factory.mktemp("text")
    example("rehearse_on_text", ROOT / "tests/support/prose.txt", "--dir", folder, "--steps", 6)
    return folder


def last_checkpoint(folder):
    [checkpoint] = folder.glob("llama3_70b_perf/checkpoints/*-last")
    return checkpoint


def test_continue_and_export(on_text, tmp_path, monkeypatch):
    script = example("continue_and_export", as_main=False)
    small = dict(rehearse=True, max_steps=2, seq_length=16, num_gpus_per_node=2, lr=1e-3)
    continued = run_recipe(
        script["recipe_for"](last_checkpoint(on_text), on_text / "text", TOKENIZER, tmp_path, **small)
    )
    assert continued.losses[0] < 10.3  # an untrained model has ln 50257 = 10.8

    assert script["export"](tmp_path) == tmp_path / "huggingface"
    run_forked([partial(_load_without_this_package, next(tmp_path.glob("continued/checkpoints/*-last")))])
    from transformers import AutoModelForCausalLM, AutoTokenizer

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    assert exported.config.max_position_embeddings == 32  # the checkpoint's, though this run had 16 tokens
    text = AutoTokenizer.from_pretrained(tmp_path / "huggingface")(
        (ROOT / "tests/support/prose.txt").read_text()[:120], return_tensors="pt"
    )
    assert exported(text.input_ids, labels=text.input_ids).loss < 10.3


def _load_without_this_package(checkpoint):
    for name in [name for name in sys.modules if name.startswith("nemo_overlap")]:
        sys.modules[name] = None
    assert isinstance(io.load_context(checkpoint, subpath="model"), llm.LlamaModel)


def test_another_tokenizer_than_the_checkpoints_is_refused(on_text, output):
    keys = dict(restore_from=last_checkpoint(on_text), data_path=on_text / "text", num_gpus_per_node=1)
    with pytest.raises(RuntimeError):
        train(llama3_70b_perf, tokenizer="google-bert/bert-base-uncased", **keys)
    assert "a tokenizer of 50257 tokens, which is not the data's" in output()


def test_a_blend_is_indexed_beforehand_and_outlives_an_edit(on_text, tmp_path, monkeypatch, capsys):
    for suffix in (".bin", ".idx"):
        (tmp_path / f"copy{suffix}").write_bytes((on_text / f"text{suffix}").read_bytes())
    (blend := tmp_path / "blend.yaml").write_text(f"{on_text}/text: 0.75\ncopy: 0.25\n")
    keys = dict(data_path=blend, tokenizer=TOKENIZER, dir=tmp_path, max_steps=2, rehearse=True, num_gpus_per_node=1)

    assert nemo_overlap(["index", "llama3_70b_perf", *(f"{key}={value}" for key, value in keys.items())]) == 0
    indices = {path: path.stat().st_mtime_ns for path in (tmp_path / "data_index").iterdir()}
    assert len(train(llama3_70b_perf, **keys).losses) == 2
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "data_index").iterdir()} == indices

    blend.write_text("copy: 1\n")
    assert len(submitted(llama3_70b_perf(**keys | {"max_steps": 3}), monkeypatch).losses) == 1
    record = json.loads((tmp_path / "llama3_70b_perf/overlap_run.json").read_text())
    assert record["mathematics"]["blend"][0::2] == ["0.75", "0.25"]
    assert "the run keeps its blend" in capsys.readouterr().err
