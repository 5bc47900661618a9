"""A run that outlasts its job, on a real Slurm."""

import os
import re

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.commands import BIN, ROOT
from tests.support.preempt import WAITING, AwaitPreemption

pytestmark = pytest.mark.ranks


def test_a_job_saves_and_is_requeued_until_it_is_done(cluster, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    recipe = llama3_70b_perf(rehearse=True, dir=tmp_path / "a run", max_steps=5, save_every=2, save_lead_s=600)
    recipe.trainer.callbacks.append(run.Config(AwaitPreemption))
    executor = run.SlurmExecutor(
        account="test",
        time="60",
        exclusive=True,
        packager=run.Packager(),
        env_vars={"PYTHONPATH": str(ROOT)},
        poll_estimated_start_time=False,
    )
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)
    job_id = cluster.last_job()

    cluster.while_running(job_id, lambda: any(tmp_path.glob(f"a run/*/{WAITING}")))
    # With a limit as long as the lead, each later attempt is out of time after one step.
    cluster.ask("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")
    cluster.ask("scancel", "--signal=TERM", job_id)  # as a preemption starts, but only we will requeue
    state = cluster.final_state(job_id)

    logs = [log.read_text() for log in sorted(nemorun_home.rglob("log-*.out"))]
    assert state == "COMPLETED", logs
    assert [re.findall(r"step (\d)/5  loss", log) for log in logs] == [["1", "2", "3"], ["4"], ["5"]]
    assert [re.findall(r"saving and stopping .* because (.*)\.", log) for log in logs] == [
        ["it got SIGTERM"],
        ["its time is nearly up"],
        [],
    ]
    assert not any("did not say when this job ends" in log for log in logs)
