"""A run that stops at its time limit, and goes on with other keys."""

import json
import math
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml
from megatron.bridge.training.callbacks import Callback

from nemo_overlap.run_files import DEADLINE_VARIABLE, REQUEUE_MARKER_VARIABLE
from nemo_overlap.status.reading import read_status
from tests.bridge.training import data_of_one_token, train

RECIPE = "llama3_8b_perf"


class Rates(Callback):
    def __init__(self, path):
        self.path, self.seen = path, []

    def on_train_step_start(self, context):
        self.seen.append(max(float(group["lr"]) for group in context.optimizer.param_groups))
        self.path.write_text(json.dumps(self.seen))


def test_a_run_stops_in_time_and_goes_on_with_another_rate_and_batch(tmp_path, monkeypatch, capfd):
    keys = dict(
        dir=tmp_path, name="run", num_gpus_per_node=1, save_every=100, keep_last=1, **data_of_one_token(tmp_path)
    )
    with monkeypatch.context() as patch:
        patch.setenv(DEADLINE_VARIABLE, str(int(time.time())))
        patch.setenv(REQUEUE_MARKER_VARIABLE, str(tmp_path / "requeue"))
        assert len(train(RECIPE, **keys, global_batch_size=64).losses) == 1
    assert ((tmp_path / "requeue").exists(), read_status(tmp_path / "run").state) == (True, "stopped")
    assert "Pretrain failed" not in "".join(capfd.readouterr())

    checkpoints = tmp_path / "run/checkpoints"
    unfinished = shutil.copytree(checkpoints / "iter_0000001", checkpoints / "iter_0000009")
    (unfinished / "run_config.yaml").unlink()  # as a job killed in a save leaves it
    train(RECIPE, callbacks=[Rates(tmp_path / "rates")], **keys, global_batch_size=2, lr=1e-3, min_lr=0)
    cosine = [1e-3 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(1, 6)]
    assert json.loads((tmp_path / "rates").read_text()) == pytest.approx(cosine)
    assert read_status(tmp_path / "run").checkpoints == [6]
    assert [path.name for path in checkpoints.glob("set_aside/*/*")] == ["was_iter_0000009"]
    assert "[data-reordered]" in capfd.readouterr().err


class KilledInSave(Callback):
    """Dies within the config of step 4's checkpoint, which Bridge 0.6 calls the latest by then."""

    def on_train_step_end(self, context):
        def write_some(_, stream, **__):
            print("model: {}", file=stream, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

        if context.state.train_state.step + 1 == 4:
            yaml.safe_dump = write_some


def test_a_run_goes_on_from_its_newest_whole_checkpoint_whatever_bridges_markers_say(tmp_path, capfd):
    keys = dict(dir=tmp_path, name="run", num_gpus_per_node=1, max_steps=4, save_every=2)
    checkpoints = tmp_path / "run/checkpoints"
    with pytest.raises(RuntimeError):
        train(RECIPE, callbacks=[KilledInSave()], **keys, keep_last=1)
    assert (checkpoints / "iter_0000004/train_state.pt").exists()
    assert read_status(tmp_path / "run").checkpoints == [2]

    assert len(losses := train(RECIPE, **keys, keep_last=2).losses) == 2
    assert read_status(tmp_path / "run").checkpoints == [2, 4]
    assert "[unfinished-set-aside]" in capfd.readouterr().err

    (checkpoints / "iter_0000004").rename(tmp_path / "elsewhere")
    assert train(RECIPE, **keys).losses == losses
    assert "The run goes on from iter_0000002." in capfd.readouterr().err

    (checkpoints / "latest_checkpointed_iteration.txt").unlink()
    assert len(train(RECIPE, **keys | {"max_steps": 5}).losses) == 1


def test_going_back_by_the_marker_keeps_the_later_checkpoint_and_the_way_forward_works(tmp_path, capfd):
    keys = dict(dir=tmp_path, name="run", num_gpus_per_node=1, save_every=2)
    checkpoints = tmp_path / "run/checkpoints"
    train(RECIPE, **keys, max_steps=4)
    (marker := checkpoints / "latest_checkpointed_iteration.txt").write_text("2\n")
    assert len(train(RECIPE, **keys, max_steps=3).losses) == 1
    said = capfd.readouterr().err
    assert ("[later-set-aside]" in said, "You may delete" in said) == (True, False)

    (later,) = checkpoints.glob("set_aside/later_*/was_iter_0000004")
    later.rename(checkpoints / "iter_0000004")
    marker.unlink()
    assert len(train(RECIPE, **keys, max_steps=5).losses) == 1


class KilledInDeletion(Callback):
    """Dies when the oldest checkpoint has lost its tensors, and still has the files that say it is whole."""

    def on_train_start(self, context):
        rmtree = shutil.rmtree

        def delete_some(path, **options):
            if str(path).endswith("iter_0000001"):
                for tensors in Path(path).glob("*.distcp"):
                    tensors.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            rmtree(path, **options)

        shutil.rmtree = delete_some


def test_a_half_deleted_checkpoint_is_not_listed_and_the_next_start_removes_it(tmp_path):
    keys = dict(dir=tmp_path, name="run", num_gpus_per_node=1, max_steps=5, save_every=1)
    with pytest.raises(RuntimeError):
        train(RECIPE, callbacks=[KilledInDeletion()], **keys, keep_last=2)
    assert read_status(tmp_path / "run").checkpoints == [2, 3]

    assert len(train(RECIPE, **keys, keep_last=3).losses) == 2
    left = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir() if path.is_dir())
    assert left == ["iter_0000003", "iter_0000004", "iter_0000005"]
