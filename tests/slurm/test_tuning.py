"""A tuning on a real Slurm."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin, tune
from nemo_overlap.plan.records.tuned_file import read_tuned_file
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.run_files import RECORD_FILE
from tests.support.commands import BIN, ROOT, command
from tests.support.container import EXAMPLE_IMAGE, IMAGE_PATH, PYTHON_HOME
from tests.support.project import commit_with_workspace
from tests.support.stopping_short import Job, write_shims
from tests.support.trial_faults import Spoil
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("nemorun_home")]

KEYS = dict(rehearse=True, tp=1, pp=1, micro_batch_size=8)  # which leave only the bucket size to tune
IMAGE = "/images/for-tuning.sqsh"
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
    recipe.trainer.callbacks.append(run.Config(Spoil, {"1": "kill", "4": "hang"}, BEST, step_s=1.2))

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


def test_the_command_tunes_for_the_nodes_gpu_in_a_container_and_finds_its_job_again(cluster, tmp_path):
    """Each trial stops short of training, so the default counts as crashed."""
    variables = {"PATH": f"/opt/shims:{IMAGE_PATH}", "REPORTS": "/runs/tuning/reports"}
    image = cluster.containers.add_image(IMAGE, sys.prefix, variables)
    write_shims(image / "opt/shims", f"{PYTHON_HOME}/bin/python")
    (folder := cluster.containers.on_host("/runs/tuning")).mkdir()
    job, project = Job(cluster, folder), commit_with_workspace(tmp_path / "project")
    (project / "workspace.py").write_text((project / "workspace.py").read_text().replace(EXAMPLE_IMAGE, IMAGE))
    cluster.install(everywhere="b200")
    out = project / "tuned.json"
    arguments = ["tune", "llama3_8b_perf", "num_nodes=1", "--executor=cluster", "--minutes=99"]

    with subprocess.Popen([BIN / "nemo-overlap", *arguments], env=os.environ | job.env, cwd=project) as interrupted:
        wait_for(lambda: interrupted.poll() is not None or (out.exists() and "job_id" in out.read_text()), "a job", 300)
        interrupted.kill()
    [queued] = read_tuned_file(out).queued
    again = command("nemo-overlap", *arguments, env=job.env, cwd=project)

    assert (again.returncode, cluster.last_job()) == (1, str(queued.job_id)), again.stderr
    assert "Tuning llama3_8b_perf on 1 x 8 b200" in again.stderr
    assert again.stdout.startswith("The default did not train")
    assert "TimeLimit=01:44:00" in cluster.ask("scontrol", "show", "job", cluster.last_job())
    assert [task["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] for task in job.tasks] == ["32"] * 8
    [tuning] = read_tuned_file(out).tunings
    assert (tuning.state, tuning.gpu, len(tuning.trials)) == ("failed", "b200", 2)
