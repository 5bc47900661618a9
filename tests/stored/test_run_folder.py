"""The files that checkpointing leaves in a run's folder must open in every later release."""

import shutil
from pathlib import Path

import pytest
import torch

from nemo_overlap.node import history
from nemo_overlap.node.going_back import GoBack
from nemo_overlap.node.lock import holder
from nemo_overlap.node.retention import Retention
from nemo_overlap.training.seeding import STATE_FILE, read_state

RUN = Path(__file__).with_name("run_folder_1")
ONE_RANK = dict(seed=1234, ranks=1, tp=1, pp=1, vp=1, cp=1, ep=1, etp=1, micro_batch_size=2)


def test_a_lock_names_its_holder(tmp_path):
    shutil.copytree(RUN / "lock", tmp_path / "lock", copy_function=shutil.copy)  # which is then freshly touched
    assert str(holder(tmp_path)) == "Slurm job 41 (process 4242 on n1)"


def test_an_attempts_history_opens():
    entries = history.read(RUN.with_name("history_format_1") / "history.jsonl")
    assert [each.step for each in entries if each.saved] == [2, 4]
    assert [each.step for each in entries if each.loss and each.step_s and each.host_gib] == [1, 2, 3, 4]


def test_a_note_of_going_back_opens():
    assert GoBack(2, "207dd798a2d4", "5f1c09be3a77").was_granted(RUN / "checkpoints")


def test_a_checkpoint_that_was_marked_temporary_still_expires(tmp_path):
    folder = shutil.copytree(RUN / "checkpoints", tmp_path / "checkpoints")
    (folder / "step=3").mkdir()
    assert Retention(keep_last=1).expire(folder) == [folder / "step=2"]


def test_random_streams_open_for_their_own_seed_and_layout_only():
    state = read_state(RUN / "checkpoints/step=2", 0, ONE_RANK)
    assert torch.Generator().set_state(state["streams"]["model-parallel-rng"]).initial_seed() > 0
    assert state.keys() == {"python", "numpy", "cpu", "cuda", "streams"}
    with pytest.raises(LookupError, match=r"saved with seed=1234$"):
        read_state(RUN / "checkpoints/step=2", 0, ONE_RANK | {"seed": 7})


@pytest.mark.parametrize("kept_bytes", [0, 100, 5000])
def test_random_streams_that_were_cut_short_do_not_stop_a_resume(tmp_path, kept_bytes):
    (tmp_path / STATE_FILE).write_bytes((RUN / "checkpoints/step=2" / STATE_FILE).read_bytes()[:kept_bytes])
    with pytest.raises(LookupError, match="is damaged"):
        read_state(tmp_path, 0, ONE_RANK)
