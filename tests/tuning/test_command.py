"""`nemo-overlap tune` and `tune`, as far as they go without a cluster."""

import copy
import json
from unittest.mock import Mock

import nemo_run as run
import pytest
from lightning.pytorch.callbacks import LearningRateMonitor
from nemo.collections import llm
from nemo.lightning.pytorch.callbacks import NsysCallback
from nemo.lightning.pytorch.optim import WarmupAnnealingScheduler

from nemo_overlap import JobError, check, tune, with_overlap
from nemo_overlap.mcore.access import class_of, get
from nemo_overlap.plan.records.tuned_file import Queued
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.tuning import on_slurm
from nemo_overlap.tuning.trial_recipe import trial_recipe
from tests.support.commands import command
from tests.support.project import commit_with_workspace
from tests.support.submitting import REAL_DATA, slurm


def test_a_dry_run_lists_the_trials_and_their_cost_for_an_executor_from_the_workspace(tmp_path):
    arguments = ("llama3_70b_perf", "num_nodes=16", "--executor=cluster", "--minutes=180", "--dryrun", "--json")
    done = command("nemo-overlap", "tune", *arguments, cwd=commit_with_workspace(tmp_path))
    listed = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert listed["trials"][0]["what"] == "default" and len(listed["trials"]) > 20
    assert listed["gpu_hours"] == pytest.approx(128 * sum(each["minutes"] for each in listed["trials"]) / 60)
    assert listed["budget_gpu_hours"] == 3 * 128
    assert not (tmp_path / "tuned.json").exists()


def test_it_leaves_the_recipe_and_the_executor_as_they_are(tmp_path):
    recipe, executor = llama3_70b_perf(**REAL_DATA, tokens="10B", wandb_project="mine"), slurm()
    before = copy.deepcopy(recipe)
    assert tune(recipe, executor, minutes=180, out=tmp_path / "out", dryrun=True).trials
    assert (recipe, executor.time, executor.env_vars) == (before, "4:00:00", {})


def test_a_stock_recipe_has_its_layouts_tried_only_if_they_are_left_to_the_node(tmp_path):
    def tried(**arguments):
        recipe = with_overlap(llm.llama3_8b.pretrain_recipe(num_nodes=8), **arguments)
        return [each.what for each in tune(recipe, slurm(), minutes=180, out=tmp_path / "out", dryrun=True).trials[:-1]]

    assert all(name.startswith("default") for name in tried())
    assert not all(name.startswith("default") for name in tried(layout="auto"))


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda: dict(minutes="soon"), "bad-budget", "must be a number"),
        (lambda: dict(minutes=5), "bad-budget", "takes 9 trials"),
        (lambda: dict(minutes=300), "bad-budget", "tune for 235 minutes"),
        (lambda: dict(executor=None), "not-tunable", "no GPU to tune on"),
        (lambda: dict(executor=slurm(launcher="ft")), "not-tunable", "ft_launcher"),
        (lambda: dict(executor=slurm(srun_args=["--label"])), "not-tunable", "Remove --label"),
        (lambda: dict(executor=slurm(srun_args=["-o", "mine.log"])), "not-tunable", "Remove -o"),
        (lambda: dict(executor=slurm(array="0-3")), "not-tunable", "several tuners"),
        (lambda: dict(executor=run.DockerExecutor(container_image="x")), "not-tunable", "DockerExecutor"),
        (lambda: dict(recipe=llm.llama3_8b.pretrain_recipe()), "not-tunable", "with_overlap"),
        (lambda: dict(recipe=with_overlap(llm.llama3_8b.finetune_recipe())), "not-tunable", "with adapters"),
        (lambda: dict(recipe=llama3_70b_perf(tp=3)), "heads-by-tp", "3"),
        (lambda: dict(recipe=llama3_70b_perf(num_nodes=4)), "executor-size", "num_nodes=4"),
        (lambda: dict(out="/no/such/folder/tuned.json"), "bad-file", "Cannot write"),
    ],
)
def test_a_bad_call_is_refused_before_anything_queues(tmp_path, change, code, words):
    call = dict(recipe=llama3_70b_perf(), executor=slurm(), minutes=180, out=tmp_path / "out") | change()
    with pytest.raises(JobError) as refusal:
        tune(**call)
    assert words in next(each.message for each in refusal.value.findings if each.code == code)


def test_a_file_that_holds_something_else_is_not_overwritten(tmp_path):
    (out := tmp_path / "notes.json").write_text('{"mine": 1}')
    with pytest.raises(JobError, match="did not write it"):
        tune(llama3_70b_perf(), slurm(), minutes=180, out=out)
    assert out.read_text() == '{"mine": 1}'


def test_a_dry_run_needs_neither_an_executor_nor_a_gpu(tmp_path):
    assert tune(llama3_70b_perf(gpu="b200"), minutes=180, out=tmp_path / "out", dryrun=True).plan.job.gpus == 64


def test_a_trial_has_nothing_that_would_fail_it_or_change_its_time():
    recipe = llama3_70b_perf(**REAL_DATA, profile_steps="3-5")
    recipe.trainer.callbacks += [run.Config(LearningRateMonitor), run.Config(NsysCallback, start_step=3, end_step=5)]
    recipe.data.rampup_batch_size = [32, 32, 100_000]
    recipe.optim.lr_scheduler = run.Config(WarmupAnnealingScheduler, warmup_ratio=0.1)
    trial = trial_recipe(recipe, check(llama3_70b_perf()).job)
    kept = {class_of(each).__name__ for each in trial.trainer.callbacks}
    assert not kept & {"LearningRateMonitor", "NsysCallback", "Profile", "SaveBeforeStop"}
    assert trial.data.rampup_batch_size is get(trial.optim.lr_scheduler, "warmup_ratio") is None


@pytest.mark.parametrize(("states", "submits"), [(["RUNNING", "CANCELLED"], False), (["CANCELLED"] * 2, True)])
def test_a_job_that_is_cancelled_while_it_is_followed_is_not_submitted_again(tmp_path, monkeypatch, states, submits):
    def submit(*arguments):
        submitted.append(Queued(arguments[-1].asked, 1 + len(submitted), str(tmp_path)))
        return submitted[-1]

    submitted, answers = [], iter([KeyboardInterrupt, *states, "COMPLETED"])
    monkeypatch.setattr(on_slurm, "submit", submit)
    monkeypatch.setattr(on_slurm.Follower, "_state", Mock(side_effect=answers))
    for ending in (KeyboardInterrupt, JobError):
        with pytest.raises(ending):
            tune(llama3_70b_perf(), slurm(), minutes=180, out=tmp_path / "out")
    assert len(submitted) == 1 + submits
