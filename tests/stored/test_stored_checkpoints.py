"""Real checkpoints of earlier releases must resume. Each has two of four steps, from two ranks with padded buckets."""

import shutil
from pathlib import Path

import fiddle as fdl
import pytest

from nemo_overlap import JobError
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.training import on_node, submitted

pytestmark = pytest.mark.ranks

TINY = dict(num_layers=1, hidden_size=8, ffn_hidden_size=16, num_attention_heads=2, num_query_groups=2, kv_channels=4)
LAST_LOSSES = [5.429234504699707, 5.378024578094482]  # of the unbroken runs that wrote them


def going_on_from(sample, folder, **layout):
    shutil.copytree(Path(__file__).with_name(sample), folder / "run", dirs_exist_ok=True)
    recipe = llama3_70b_perf(rehearse=True, dir=folder, name="run", save_every=2, num_gpus_per_node=2, **layout)
    fdl.assign(recipe.model.config, **TINY)
    return recipe


def test_one_of_the_first_release_resumes_on_its_own_layout_and_stays(tmp_path, monkeypatch):
    with pytest.raises(JobError, match="cannot-resume"):
        on_node(going_on_from("checkpoint_1", tmp_path, tp=2, pp=1), monkeypatch)
    resumed = submitted(going_on_from("checkpoint_1", tmp_path, pp=1, keep_last=1), monkeypatch)
    assert resumed.losses == pytest.approx(LAST_LOSSES, rel=1e-5)
    assert (tmp_path / "run/checkpoints/step=1-last/weights/common.pt").exists()


def test_one_with_an_index_resumes_on_another_layout(tmp_path, monkeypatch):
    resumed = submitted(going_on_from("checkpoint_1_with_index", tmp_path, tp=2, pp=1), monkeypatch)
    assert resumed.losses == pytest.approx(LAST_LOSSES, rel=1e-5)
