"""Bridge jobs on a real Slurm, submitted from an environment that has NeMo-Run and no NeMo."""

import importlib.util
import json
import os
import re

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin, versions
from nemo_overlap.bridge.recipe_config import config_for
from nemo_overlap.node.handoff import NODE_VARIABLE, Node
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.run_options import RunOptions
from tests.support.commands import BIN, command
from tests.support.stopping_short import Job

pytestmark = pytest.mark.usefixtures("nemorun_home")

AWKWARD = "a b 'c' \"d\" $HOME $(touch ran) `touch ran`; touch ran #"


def script(*words):
    return run.Script("nemo_overlap.bridge", m=True, entrypoint="python", args=list(words))


def submit(task, **executor):
    executor = run.SlurmExecutor(account="test", packager=run.Packager(), poll_estimated_start_time=False, **executor)
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(task, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)


@pytest.fixture
def job(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(cluster, tmp_path)
    for name, value in job.env.items():
        monkeypatch.setenv(name, value)
    return job


def test_there_is_no_nemo_here():
    assert not any(map(importlib.util.find_spec, ("nemo", "lightning")))


def test_one_job_resolves_for_whichever_gpu_it_gets(cluster, job, monkeypatch):
    def resolved():
        assert len(job.tasks) == 8
        with monkeypatch.context() as patch:
            patch.setenv(NODE_VARIABLE, job.tasks[0]["env"][NODE_VARIABLE])
            model = config_for(Node.of_this_process().booted_plan(), RunOptions()).model
        [connections] = {task["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] for task in job.tasks}
        table = model.tp_comm_overlap_cfg
        return connections, model.tensor_model_parallel_size, model.cuda_graph_impl, table["proj_fprop"]["num_sm"]

    cluster.install(everywhere="h100")
    submit(script("llama3_70b_perf"), nodes=8, ntasks_per_node=8, launcher="torchrun")
    assert cluster.final_state(cluster.last_job()) == "COMPLETED", job.log
    assert resolved() == ("1", 4, "none", 24)

    cluster.install(everywhere="b200")
    assert job.submit_again() == "COMPLETED", job.log
    assert resolved() == ("32", 2, "transformer_engine", 32)


def test_keys_arrive_as_text(cluster, job, tmp_path):
    cluster.install(everywhere="h100")
    words = ["llama3_8b_perf", f"dir={tmp_path}/{AWKWARD}"]
    submit(script(*words), nodes=1, ntasks_per_node=8, launcher="torchrun")
    assert cluster.final_state(cluster.last_job()) == "COMPLETED", job.log
    assert {tuple(task["arguments"][-2:]) for task in job.tasks} == {tuple(words)}
    assert not list(tmp_path.rglob("ran"))


def test_a_rehearsal_on_two_nodes_is_requeued_until_it_is_done(cluster, job, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")  # the real python
    keys = ["rehearse=True", "max_steps=2", "save_every=2", "save_lead_s=1800", f"dir={tmp_path}", "name=run"]
    # With a limit as long as the lead, each attempt is out of time after one step.
    submit(script("llama3_70b_perf", *keys), nodes=2, ntasks_per_node=1, time="00:30:00")
    state = cluster.final_state(cluster.last_job())
    logs = [log.read_text() for log in sorted(nemorun_home.rglob("log-*.out"))]
    assert state == "COMPLETED", logs
    assert [re.findall(r"step (\d)/2  loss", log) for log in logs] == [["1"], ["2"]]
    assert json.loads(command("nemo-overlap", "status", tmp_path / "run", "--json").stdout)["state"] == "finished"


@pytest.mark.parametrize(
    ("words", "executor", "said"),
    [
        (["tp=3"], {}, "tp"),
        ([f"dir=/runs/{AWKWARD}"], {}, "launcher='torchrun'"),
        (["keep_every=100"], {}, "keep_every is not honoured"),
        ([], {"container_image": "nvidia/nemo:25.11"}, "Megatron-Bridge is too old"),
    ],
)
def test_a_bad_job_is_refused_before_it_queues(cluster, job, words, executor, said):
    before = cluster.last_job()
    with pytest.raises(JobError, match=said):
        submit(script("llama3_70b_perf", *words), nodes=8, ntasks_per_node=8, **executor)
    assert cluster.last_job() == before


def test_a_nemo_job_that_lands_here_is_told_the_line_to_use(tmp_path):
    with pytest.raises(JobError, match=r"python -m nemo_overlap\.bridge llama3_70b_perf"):
        versions.require_for_saved_job(str(tmp_path), "llama3_70b_perf")
