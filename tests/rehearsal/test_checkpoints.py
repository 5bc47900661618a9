"""What a run keeps, where it resumes, and who may use its folder, on real CPU ranks with asynchronous saves."""

import multiprocessing
import os
import re
import shutil
import signal
from pathlib import Path

import fiddle as fdl
import nemo_run as run
import pytest
import torch.distributed as dist
from nemo import lightning as nl
from nemo.collections.llm.recipes.log.default import default_log, default_resume

from nemo_overlap.graph.checkpoints import checkpoint_findings
from nemo_overlap.node import lock
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.plan.findings import JobError
from nemo_overlap.recipes import gpt3_5b_perf, llama3_70b_perf
from nemo_overlap.run_files import REQUEUE_MARKER_VARIABLE
from nemo_overlap.training import ranks
from tests.support.training import adding, on_node, run_recipe, train

pytestmark = pytest.mark.ranks

FAILED = "of the rehearsal ended with status"
ONE_RANK = dict(num_gpus_per_node=1, max_steps=8, save_every=2)


def small(folder, edit=None, **keys):
    return train(llama3_70b_perf, edit, **ONE_RANK | {"dir": folder, "name": "run"} | keys)


def steps(folder):
    return [checkpoint.step for checkpoint in whole_checkpoints(folder / "run")]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for_saves(trainer, *_):
    trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)


def dying_after(step):
    def die(trainer, *_):
        wait_for_saves(trainer)
        if trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    return adding(on_train_batch_start=die)


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, small(folder, keep_last=4)


@pytest.fixture
def finished(_finished, tmp_path):
    """Copies a finished run to `tmp_path`, with its files' times in the wrong order. Returns its losses."""
    shutil.copytree(_finished[0], tmp_path, symlinks=True, dirs_exist_ok=True)
    for step, path in whole_checkpoints(tmp_path / "run"):
        os.utime(path, (1000 - step,) * 2)
    return _finished[1].losses


@pytest.mark.parametrize(("by_time", "kept"), [(False, [3, 4, 5]), (True, [3, 5])])
def test_it_keeps_the_last_and_the_milestones_whatever_validation_does(tmp_path, by_time, kept):
    def never_without_one(trainer, *_):
        assert trainer.strategy.async_save
        if trainer.global_step == 4:
            wait_for_saves(trainer)
        assert trainer.global_step < 4 or steps(tmp_path)

    def edit(recipe):
        adding(on_train_batch_start=never_without_one)(recipe)
        if by_time:  # as on real data, where no save falls due in so short a run
            every_15_minutes = default_log().ckpt.train_time_interval
            fdl.assign(recipe.log.ckpt, every_n_train_steps=None, train_time_interval=every_15_minutes)

    small(tmp_path, edit, max_steps=5, keep_last=2, keep_every=3, validate_every=1)
    assert steps(tmp_path) == kept
    folders = {path.name for path in (tmp_path / "run/checkpoints").iterdir() if path.is_dir()}
    assert folders == {*(f"step={step}" for step in kept), "step=5-last"}


def test_it_goes_back_once_and_the_later_checkpoints_stay(tmp_path, finished, monkeypatch, output):
    def job(edit=lambda recipe: None, **keys):
        recipe = llama3_70b_perf(rehearse=True, dir=tmp_path, name="run", num_gpus_per_node=1, save_every=2, **keys)
        edit(loaded := on_node(recipe, monkeypatch))
        return run_recipe(loaded)

    later = [contents(path) for _, path in whole_checkpoints(tmp_path / "run")[1:]]
    with pytest.raises(RuntimeError, match=FAILED):
        job(dying_after(5), resume_step=2, keep_last=1)
    assert steps(tmp_path) == [2, 4]
    assert "went-back" in output()

    assert job(resume_step=2, keep_last=1).losses == finished[4:]  # as after a requeue
    assert "already-went-back" in output()
    assert steps(tmp_path) == [2, 8]
    [aside] = (tmp_path / "run/checkpoints/set_aside").iterdir()
    assert [contents(path) for path in sorted(aside.iterdir())] == later

    assert len(job(resume_step=2, lr=1e-3, max_steps=3).losses) == 1
    assert steps(tmp_path) == [2, 3]


def test_a_missing_step_is_refused_and_the_folder_is_free_again(tmp_path, finished):
    with pytest.raises(JobError, match=r"resume_step=3.* steps 2, 4, 6, 8\."):
        small(tmp_path, resume_step=3)
    assert lock.holder(tmp_path / "run") is None


@pytest.mark.parametrize(("max_steps", "said"), [(8, "The run has finished"), (5, "is already at step 8")])
def test_a_finished_run_says_so_and_succeeds(tmp_path, finished, monkeypatch, output, max_steps, said):
    monkeypatch.setenv(REQUEUE_MARKER_VARIABLE, str(tmp_path / "requeue"))
    monkeypatch.setenv("FAULT_TOL_FINISHED_FLAG_FILE", str(tmp_path / "finished"))
    before = contents(tmp_path / "run/checkpoints")
    assert small(tmp_path, max_steps=max_steps).ranks == []
    assert said in output()
    assert contents(tmp_path / "run/checkpoints") == before
    assert (tmp_path / "finished").exists() and not (tmp_path / "requeue").exists()
    assert lock.holder(tmp_path / "run") is None


def test_a_death_during_the_first_save_needs_no_cleaning(tmp_path, _finished):
    with pytest.raises(RuntimeError, match=FAILED):
        small(tmp_path, adding(on_save_checkpoint=lambda *_: os.kill(os.getpid(), signal.SIGKILL)))
    assert (tmp_path / "run/checkpoints/step=2-unfinished").exists()
    (tmp_path / "run/checkpoints/step=2/weights").mkdir(parents=True)
    (tmp_path / "run/checkpoints/step=1-last").mkdir()  # as an earlier release would have left it
    (tmp_path / "run/checkpoints/step=1-last-unfinished").touch()
    assert small(tmp_path, save_every=8).losses == _finished[1].losses
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {
        *("step=8", "step=8-last", "step=8-temporary")
    }


def test_checkpoints_under_nemos_names_resume_and_are_never_deleted(tmp_path, _finished, output):
    def as_nemo_saves(recipe):
        recipe.log, recipe.resume = default_log(dir=str(tmp_path), name="run"), default_resume()
        fdl.assign(recipe.log.ckpt, every_n_train_steps=2, train_time_interval=None)
        dying_after(5)(recipe)

    with pytest.raises(RuntimeError, match=FAILED):
        small(tmp_path, as_nemo_saves, validate_every=1)
    folder = tmp_path / "run/checkpoints"
    before, earlier = contents(folder), steps(tmp_path)
    assert len(earlier) > 1 and earlier[-1] == 5
    assert all("val_loss" in path.name for path in folder.iterdir())

    assert small(tmp_path, keep_last=1).losses == _finished[1].losses[5:]
    assert contents(folder).items() > before.items()
    assert steps(tmp_path) == [*earlier, 8]
    assert "dropout-differs" not in output()

    def keeping_the_best(recipe):
        fdl.assign(recipe.log.ckpt, save_top_k=1, monitor="val_loss")

    for max_steps in (12, 16):
        small(tmp_path, keeping_the_best, keep_last=1, max_steps=max_steps, validate_every=1)
    assert contents(folder).items() > before.items()
    assert len([step for step in steps(tmp_path) if step > 5]) <= 2  # the best and the last


def test_a_job_that_leaves_out_the_keys_deletes_no_more_than_the_run_did(tmp_path, finished, monkeypatch):
    def job(**keys):
        keys |= dict(rehearse=True, dir=tmp_path, name="run", num_gpus_per_node=1, save_every=2)
        run_recipe(on_node(llama3_70b_perf(**keys), monkeypatch))
        return steps(tmp_path)

    assert job(max_steps=10, keep_every=3) == [6, 8, 9, 10]  # the run has keep_last=4
    assert job(max_steps=16)[-5:] == [9, 12, 14, 15, 16]


def test_a_rule_that_was_given_as_an_override_is_kept_too(tmp_path, monkeypatch):
    small(tmp_path, lambda recipe: setattr(recipe.log.ckpt, "keep_last", 9), max_steps=4)
    run_recipe(on_node(llama3_70b_perf(rehearse=True, dir=tmp_path, name="run", **ONE_RANK), monkeypatch))
    assert steps(tmp_path) == [2, 4, 6, 8]


def test_a_second_job_is_refused_on_every_rank_and_the_first_goes_on(tmp_path, _finished):
    fork = multiprocessing.get_context("fork")
    training, may_go_on, refusals = fork.Event(), fork.Event(), fork.Queue()

    def pause(trainer, *_):
        if trainer.global_step == 3:
            wait_for_saves(trainer)
            training.set()
            may_go_on.wait(300)

    def first():
        assert small(tmp_path, adding(on_train_batch_start=pause)).losses == _finished[1].losses

    def rank_of_second(rank, store):
        os.environ.update(TORCHELASTIC_RUN_ID="second", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        ranks.rendezvous = lambda timeout_s: (dist.FileStore(store), rank, 2)  # torchrun's would open a port
        try:
            small(tmp_path, num_gpus_per_node=2)
        except JobError as problem:
            refusals.put((rank, problem.findings[0].code))

    def kept():  # the first job goes on reporting while it waits
        return {path: data for path, data in contents(tmp_path / "run").items() if path.parent != Path("status/0001")}

    store = str(tmp_path / "store")
    jobs = [fork.Process(target=first), *(fork.Process(target=rank_of_second, args=(rank, store)) for rank in (0, 1))]
    try:
        jobs[0].start()
        assert training.wait(300)
        before = kept()
        for rank in jobs[1:]:
            rank.start()
        assert sorted(refusals.get(timeout=300) for _ in jobs[1:]) == [(0, "folder-in-use"), (1, "folder-in-use")]
        assert kept() == before
        may_go_on.set()
        jobs[0].join()
        assert jobs[0].exitcode == 0
    finally:
        for job in (job for job in jobs if job.pid):
            job.kill()
    assert lock.holder(tmp_path / "run") is None


def test_a_job_that_has_lost_its_folder_saves_and_deletes_nothing_more(tmp_path, output):
    def take_over(trainer, *_):
        wait_for_saves(trainer)
        if trainer.global_step == 3:
            (tmp_path / "run/lock/2").touch()

    with pytest.raises(RuntimeError, match=FAILED):
        small(tmp_path, adding(on_train_batch_start=take_over), keep_last=1)
    assert "folder-taken" in output()
    assert [path.name for path in sorted((tmp_path / "run/checkpoints").iterdir()) if path.is_dir()] == [
        *("step=2", "step=2-last")
    ]


def with_dropout(folder, **keys):
    def validating(trainer, _):
        if trainer.is_global_zero and not trainer.sanity_checking:
            print(f"validating after step {trainer.global_step}", flush=True)

    def edit(recipe):
        fdl.assign(recipe.model.config, hidden_dropout=0.1, attention_dropout=0.1)
        adding(on_validation_start=validating)(recipe)

    keys = dict(dir=folder, name="run", save_every=2, max_steps=5, validate_every=2, tp=2, pp=2) | keys
    return train(gpt3_5b_perf, edit, **keys)


def test_dropout_resumes_exactly_and_says_so_where_it_cannot(tmp_path, output):
    unbroken = with_dropout(tmp_path)
    assert len(unbroken.ranks) == 4
    assert re.findall(r"validating after step (\d)", output()) == ["2", "4", "5"]  # Lightning adds one as the data ends
    resumed = with_dropout(tmp_path, resume_step=2)
    assert (resumed.losses, resumed.norms) == (unbroken.losses[2:], unbroken.norms[2:])
    assert re.findall(r"(?<=validating after step )\d|dropout-differs", output()) == ["4"]

    (tmp_path / "run/checkpoints/step=4/random_state.zip").unlink()
    assert with_dropout(tmp_path, resume_step=4).losses[0] != unbroken.losses[4]
    assert "because the checkpoint holds no random-number state" in output()

    assert len(with_dropout(tmp_path, resume_step=2, max_steps=3, tp=1, pp=1, num_gpus_per_node=1).losses) == 1
    assert "because the checkpoint was saved with ranks=4, tp=2, pp=2" in output()


@pytest.mark.parametrize(
    ("key", "edit", "codes"),
    [
        ("resume_step", lambda recipe: None, []),
        ("resume_step", lambda recipe: setattr(recipe, "resume", run.Config(nl.AutoResume)), ["setting-has-no-target"]),
        ("resume_step", lambda recipe: setattr(recipe.resume, "resume_from_path", "/x"), ["setting-has-no-target"]),
        ("keep_last", lambda recipe: setattr(recipe.log.ckpt, "filename", "mine"), ["filename-ignored"]),
        ("keep_last", lambda recipe: setattr(recipe.log, "ckpt", None), ["setting-has-no-target"]),
        (
            "keep_every",
            lambda recipe: setattr(recipe, "log", default_log()),
            ["setting-has-no-target", "stock-checkpoints"],
        ),
    ],
)
def test_an_override_does_not_drop_a_key_silently(key, edit, codes):
    edit(recipe := llama3_70b_perf(dir="/runs", save_every=2, **{key: 4}))
    assert [finding.code for finding in checkpoint_findings(recipe)] == codes
