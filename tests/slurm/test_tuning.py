"""A tuning on a real Slurm."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin, tune
from nemo_overlap.plan.records.tuned_file import read_tuned_file
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.run_files import RECORD_FILE
from tests.support.commands import BIN, ROOT
from tests.support.trial_faults import Spoil
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("nemorun_home")]

KEYS = dict(rehearse=True, tp=1, pp=1, micro_batch_size=8)  # which leave only the bucket size to tune
BEST = 131072  # four times the default


def test_one_job_outlives_bad_trials_and_a_preemption_and_the_next_takes_its_result(cluster, tmp_path, monkeypatch):
    def trials():
        tunings = read_tuned_file(out).tunings if out.exists() else []
        return tunings[0].trials if tunings else []

    def preempt_after_four_trials():
        wait_for(lambda: len(trials()) >= 4, "four trials", 900)
        cluster.preempt()

    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    out, before = tmp_path / "my results.json", int(cluster.last_job() or 0)
    whole_nodes = dict(nodes=2, ntasks_per_node=1, exclusive=True, mem="0", time="60", packager=run.Packager())
    executor = run.SlurmExecutor(
        account="test", env_vars={"PYTHONPATH": str(ROOT)}, poll_estimated_start_time=False, **whole_nodes
    )
    recipe = llama3_70b_perf(**KEYS)
    recipe.trainer.callbacks.append(run.Config(Spoil, {"1": "kill", "4": "hang"}, BEST, wait_s=0.7))

    with ThreadPoolExecutor() as pool:
        preemption = pool.submit(preempt_after_four_trials)
        tuning = tune(recipe, executor, minutes=40, out=out)
        preemption.result()

    assert [trial.outcome for trial in tuning.trials[:5]] == ["crashed", "measured", "measured", "hung", "measured"]
    assert "Killed" in tuning.trials[0].cause
    assert tuning.trials[3].took_s < 4 * tuning.trials[1].took_s
    assert (tuning.state, tuning.chosen) == ("finished", f"default, bucket_size={BEST}")
    assert read_tuned_file(out).tunings == [tuning]
    assert not read_tuned_file(out).queued
    assert int(cluster.last_job()) == before + 2  # ours, and the one that preempted it
    assert "Restarts=1" in cluster.ask("scontrol", "show", "job", str(before + 1))

    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        tuned = llama3_70b_perf(**KEYS, max_steps=2, dir=tmp_path, tuned=out)
        experiment.add(tuned, name="test", plugins=[PerfEnvPlugin()])
        out.unlink()  # no node needs it
        experiment.run(detach=True)
    assert cluster.final_state(cluster.last_job()) == "COMPLETED"
    plan = json.loads(next(tmp_path.rglob(RECORD_FILE)).read_text())["plan"]
    assert (plan["settings"]["bucket_size"], plan["origins"]["bucket_size"]) == (BEST, "measured")
    assert f"Measured on {tuning.date} at {tuning.step_s:.4g} s a step" in plan["reasons"]["bucket_size"]
    assert [finding for finding in plan["findings"] if finding["level"] != "note"] == []
