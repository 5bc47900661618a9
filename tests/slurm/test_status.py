"""A job that fails on a real Slurm, in a container whose paths are not the host's."""

import os
import sys

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.status.reading import read_status
from tests.support.commands import BIN, ROOT
from tests.support.faults import Fault

pytestmark = pytest.mark.ranks

IMAGE = "/images/status.sqsh"


def test_the_log_ends_with_the_rank_and_the_node_that_failed(cluster, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    cluster.containers.add_image(IMAGE, sys.prefix)
    (tmp_path / "runs").mkdir()
    recipe = llama3_70b_perf(rehearse=True, num_nodes=2, num_gpus_per_node=1, dir="/runs", max_steps=6, save_every=2)
    recipe.trainer.callbacks.append(run.Config(Fault, "kill", 1))
    executor = run.SlurmExecutor(
        account="test",
        nodes=2,
        ntasks_per_node=1,
        time="60",
        exclusive=True,
        packager=run.Packager(),
        container_image=IMAGE,
        container_mounts=[f"{tmp_path}/runs:/runs", f"{ROOT}/tests:/project/tests"],
        env_vars={"PYTHONPATH": "/project"},
        poll_estimated_start_time=False,
    )
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)
    job_id = cluster.last_job()
    state = cluster.final_state(job_id)

    [log], [batch_log] = (list(nemorun_home.rglob(name)) for name in ("log-*.out", "sbatch_*.out"))
    _, said, summary = log.read_text().partition("nemo-overlap: status of /runs/llama3_70b_perf: failed\n")
    assert (state, bool(said)) == ("FAILED", True), log.read_text() + batch_log.read_text()
    assert summary.startswith("  Cause        Rank 1 on n2 (PP rank 1) was ended by a signal (Killed).")
    assert all(line.startswith("  ") for line in summary.splitlines())

    status = read_status(tmp_path / "runs/llama3_70b_perf")
    assert (status.cause.kind, status.cause.ranks, status.cause.nodes) == ("kill", [1], ["n2"])
    assert (status.slurm_job, status.logs) == (job_id, [str(log), str(batch_log)])
