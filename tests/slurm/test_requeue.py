"""A run that outlasts its job, on a real Slurm."""

import os
import re

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.commands import BIN, ROOT
from tests.support.preempt import PreemptFirstAttempt

pytestmark = pytest.mark.ranks


def test_a_job_saves_and_is_requeued_until_it_is_done(cluster, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    # The lead is as long as the time limit, so each attempt is out of time after one step.
    recipe = llama3_70b_perf(rehearse=True, dir=tmp_path / "a run", max_steps=3, save_every=100, save_lead_s=300)
    recipe.trainer.callbacks.append(run.Config(PreemptFirstAttempt))
    executor = run.SlurmExecutor(
        account="test",
        time="5",
        packager=run.Packager(),
        env_vars={"PYTHONPATH": str(ROOT)},
        poll_estimated_start_time=False,
    )
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)

    state = cluster.final_state(cluster.last_job())

    logs = [log.read_text() for log in sorted(nemorun_home.rglob("log-*.out"))]
    assert state == "COMPLETED", logs
    assert [re.findall(r"step (\d)/3  loss", log) for log in logs] == [["1"], ["2"], ["3"]]
    assert [re.findall(r"saving and stopping .* because (.*)\.", log) for log in logs] == [
        ["it got SIGTERM"],
        ["its time is nearly up"],
        [],
    ]
