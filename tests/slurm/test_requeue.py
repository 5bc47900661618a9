"""A run that outlasts its job, on a real Slurm."""

import os
import re

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.lock import holder
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.commands import BIN, ROOT
from tests.support.preempt import WAITING, AwaitPreemption

pytestmark = pytest.mark.ranks


def submit(cluster, folder, name):
    recipe = llama3_70b_perf(rehearse=True, dir=folder, max_steps=5, save_every=2, save_lead_s=600)
    recipe.trainer.callbacks.append(run.Config(AwaitPreemption))
    executor = run.SlurmExecutor(
        account="test",
        time="60",
        exclusive=True,
        packager=run.Packager(),
        env_vars={"PYTHONPATH": str(ROOT)},
        poll_estimated_start_time=False,
    )
    with run.Experiment(name, executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)
    return cluster.last_job()


def test_a_job_holds_its_folder_saves_and_is_requeued_until_it_is_done(cluster, nemorun_home, tmp_path, monkeypatch):
    def logs_of(name):
        return [log.read_text() for log in sorted(nemorun_home.rglob(f"{name}/**/log-*.out"))]

    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    folder = tmp_path / "a run"
    job_id = submit(cluster, folder, "first")
    cluster.while_running(job_id, lambda: any(folder.glob(f"*/{WAITING}")))
    assert holder(folder / "llama3_70b_perf").slurm_job_id == job_id

    assert cluster.final_state(submit(cluster, folder, "second")) == "FAILED"
    [refused] = logs_of("second")
    assert f"is held by Slurm job {job_id} " in refused

    # With a limit as long as the lead, each later attempt is out of time after one step.
    cluster.ask("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")
    cluster.ask("scancel", "--signal=TERM", job_id)  # as a preemption starts, but only we will requeue
    state = cluster.final_state(job_id)

    logs = logs_of("first")
    assert state == "COMPLETED", logs
    assert [re.findall(r"step (\d)/5  loss", log) for log in logs] == [["1", "2", "3"], ["4"], ["5"]]
    assert [re.findall(r"saving and stopping .* because (.*)\.", log) for log in logs] == [
        ["it got SIGTERM"],
        ["its time is nearly up"],
        [],
    ]
    assert not any("did not say when this job ends" in log for log in logs)
    assert [checkpoint.step for checkpoint in whole_checkpoints(folder / "llama3_70b_perf")] == [3, 4, 5]
    assert holder(folder / "llama3_70b_perf") is None

    assert cluster.final_state(submit(cluster, folder, "again")) == "COMPLETED"
    [only_attempt] = logs_of("again")
    assert "The run has finished" in only_attempt
