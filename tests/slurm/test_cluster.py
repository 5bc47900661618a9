"""Jobs on a real Slurm. Only the driver is a stand-in, and only the compute nodes can see it."""

import os
import re
import runpy
import sys
from pathlib import Path

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.node.handoff import NODE_VARIABLE, Node
from nemo_overlap.recipes import llama3_8b_perf, llama3_70b_perf
from tests.support.commands import BIN, ROOT, command
from tests.support.container import EXAMPLE_IMAGE, IMAGE_PATH, PYTHON_HOME
from tests.support.project import commit_with_workspace
from tests.support.slurm import NODES
from tests.support.ssh import sshd
from tests.support.stopping_short import Job, write_shims
from tests.support.te import forbid_in_ranks

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("nemorun_home")]

TWO_CPUS = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
AWKWARD = "a b 'c' \"d\" $HOME $$ ${x} $(touch ran) `touch ran`; touch ran\ntouch ran #"


@pytest.fixture(scope="module")
def job(cluster):
    """Submitted once, by the `nemo` command, from a git repository. Its image holds this environment."""
    variables = {"PATH": f"/opt/shims:{IMAGE_PATH}", "REPORTS": "/runs/job/reports"}
    image = cluster.containers.add_image(EXAMPLE_IMAGE, sys.prefix, variables)
    write_shims(image / "opt/shims", f"{PYTHON_HOME}/bin/python")
    (folder := cluster.containers.on_host("/runs/job")).mkdir()
    job = Job(cluster, folder)
    project = commit_with_workspace(folder / "project")
    cluster.install(everywhere="h100")
    arguments = ["--factory", "llama3_70b_perf", "-y", "run.executor=cluster", "run.executor.launcher=torchrun"]
    submitted = command("nemo", "llm", "pretrain", *arguments, env=job.env, cwd=project)
    assert submitted.returncode == 0, submitted.stdout + submitted.stderr
    assert cluster.final_state(cluster.last_job()) == "COMPLETED", job.log
    return job


@pytest.mark.parametrize(
    ("gpu", "tp", "connections", "graphs", "proj_fprop_sms"),
    [("h100", 4, "1", None, 24), ("b200", 2, "32", "local", 32)],
)
def test_one_job_resolves_for_whichever_gpu_it_gets(
    cluster, job, monkeypatch, gpu, tp, connections, graphs, proj_fprop_sms
):
    cluster.install(everywhere=gpu)
    assert job.submit_again(load_recipe=True) == "COMPLETED", job.log

    assert sorted(task["env"]["SLURMD_NODENAME"] for task in job.tasks) == NODES
    for task in job.tasks:
        assert task["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == connections
        assert task["env"]["NVTE_FWD_LAYERNORM_SM_MARGIN"] == "16"
        assert ("PYTORCH_CUDA_ALLOC_CONF" in task["env"]) == (gpu == "h100")
        assert "nemo_run.core.runners.fdl_runner" in task["arguments"]
    assert job.log.count(f"CUDA_DEVICE_MAX_CONNECTIONS={connections} ") == 8

    sizes = ("tensor_model", "pipeline_model", "context", "virtual_pipeline_model")
    assert [job.recipe["strategy"][f"{size}_parallel_size"] for size in sizes] == [tp, 4, 2, 5]
    assert job.recipe["config"].get("cuda_graph_impl") == graphs
    assert job.recipe["strategy"]["use_te_rng_tracker"] == bool(graphs)
    assert (job.recipe["data"]["global_batch_size"], job.recipe["config"]["vocab_size"]) == (128, 128256)
    assert job.recipe["plain"]

    monkeypatch.setenv(NODE_VARIABLE, job.tasks[0]["env"][NODE_VARIABLE])
    node = Node.of_this_process()
    plan = node.plan(node.task.job, node.task.request)
    assert plan.settings["tp_comm_overlap_cfg"]["proj_fprop"]["num_sm"] == proj_fprop_sms

    assert Path(job.recipe["package"]).is_relative_to("/nemo_run")
    assert any(job.folder.glob("home/**/code/workspace.py"))  # the user's own packager still ran


def test_mixed_gpus_stop_the_job_and_are_named(cluster, job):
    cluster.install(everywhere="h100", n3="b200", n7="b200")
    assert job.submit_again() == "FAILED"
    assert re.search(
        r"mixed GPU types: b200 \(plan \w+\) on n3, n7; h100 \(plan \w+\) on n1, n2, n4, n5, n6, n8", job.log
    )


def submit(recipe, cluster, plugin=None, name="test", **executor):
    executor = run.SlurmExecutor(account="test", packager=run.Packager(), poll_estimated_start_time=False, **executor)
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name=name, plugins=[plugin or PerfEnvPlugin()])
        experiment.run(detach=True)
    return cluster.final_state(cluster.last_job())


def test_without_torchrun_the_users_values_stay_and_arrive_as_text(cluster, tmp_path, monkeypatch):
    job = Job(cluster, tmp_path)
    for name, value in job.env.items():
        monkeypatch.setenv(name, value)
    (job.reports / "load-recipe").touch()
    cluster.install(everywhere="b200")
    recipe = llama3_70b_perf(dir=AWKWARD)
    recipe.trainer.strategy.tensor_model_parallel_size = 4  # equal to what it was, but now the user's
    env_vars = {"AWKWARD": AWKWARD, "NCCL_NVLS_ENABLE": "1", "PATH": "$PATH:/more dir"}

    state = submit(recipe, cluster, nodes=4, ntasks_per_node=8, env_vars=env_vars)

    assert state == "COMPLETED", job.log
    assert len(job.tasks) == 32
    for task in job.tasks:
        assert task["env"]["AWKWARD"] == AWKWARD
        assert task["env"]["PATH"] == job.env["PATH"] + ":/more dir"
        assert (task["env"]["NCCL_NVLS_ENABLE"], task["env"]["CUDA_DEVICE_MAX_CONNECTIONS"]) == ("1", "32")
    assert job.recipe["strategy"]["tensor_model_parallel_size"] == 4
    assert job.recipe["data"]["global_batch_size"] == 64  # it followed the executor's four nodes
    assert job.recipe["log"]["log_dir"] == AWKWARD
    assert not [*tmp_path.rglob("ran"), *Path.cwd().glob("ran")]


@TWO_CPUS
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_task_with_fewer_cpus_than_ranks_is_warned(cluster, tmp_path, monkeypatch, exclusive):
    job = Job(cluster, tmp_path)
    for name, value in job.env.items():
        monkeypatch.setenv(name, value)
    cluster.install(everywhere="b200")
    cpus = len(os.sched_getaffinity(0))
    ranks = 4 if cpus >= 4 else 2  # more than the threads of one core
    size = dict(nodes=8 // ranks, ntasks_per_node=ranks, launcher="torchrun", exclusive=exclusive or None)

    assert submit(llama3_8b_perf(), cluster, **size) == "COMPLETED", job.log

    assert [len(task["cpus"]) >= ranks for task in job.tasks] == [exclusive] * size["nodes"]
    assert ("warning [few-cpus]" in job.log) != exclusive


@TWO_CPUS
@pytest.mark.parametrize("numa_binding", [True, False])
def test_each_rank_is_bound_near_its_gpu(cluster, tmp_path, monkeypatch, numa_binding):
    job = Job(cluster, tmp_path)
    for name, value in job.env.items():
        monkeypatch.setenv(name, value)
    cpus = sorted(os.sched_getaffinity(0))
    cluster.driver.answer("h100", "n1", near=[(cpus[::2], [0]), (cpus[1::2], [0])])
    recipe = llama3_8b_perf(numa_binding=numa_binding)

    state = submit(recipe, cluster, ntasks_per_node=8, exclusive=True, srun_args=["--cpu-bind=none"])

    assert state == "COMPLETED", job.log
    bound = {int(task["env"]["SLURM_LOCALID"]): sorted(task["cpus"]) for task in job.tasks}
    assert bound == {rank: cpus[rank % 2 :: 2] if numa_binding else cpus for rank in range(8)}
    assert job.log.count("CUDA_DEVICE_MAX_CONNECTIONS=") == 1


def test_a_group_of_scripts_boots_and_vboost_is_undone(cluster, tmp_path, monkeypatch):
    (tmp_path / "sudo").write_text(f'#!/bin/bash\necho "$SLURMD_NODENAME $*" >> {tmp_path}/sudo.log\n')
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    cluster.install(everywhere="h100")
    # The job ends with its first script, so each waits for the lines of both scripts on both nodes.
    wait = f"until [ $(cat {tmp_path}/[ab] | wc -l) = 4 ]; do sleep 0.1; done"
    scripts = [run.Script(inline=f'echo "$CUDA_DEVICE_MAX_CONNECTIONS" >> {tmp_path}/{name}; {wait}') for name in "ab"]
    group = dict(srun_args=["--overlap"], wait_time_for_group_job=0, monitor_group_job=False)

    plugin = PerfEnvPlugin(tp=2, enable_vboost=True)
    # NeMo-Run replaces NAME-0 throughout the log's path, so "test" would turn pytest-0 into pytest-1.
    assert submit(scripts, cluster, plugin, name="pair", nodes=2, **group) == "COMPLETED"

    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "1\n1\n"
    calls = (tmp_path / "sudo.log").read_text().splitlines()
    for level, lines in (1, calls[:2]), (0, calls[2:]):
        assert sorted(lines) == [f"{node} nvidia-smi boost-slider --vboost {level}" for node in ("n1", "n2")]


def test_a_rehearsal_trains_across_two_nodes(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    recipe = llama3_70b_perf(rehearse=True, max_steps=8)
    forbid_in_ranks(tmp_path)

    state = submit(recipe, cluster, nodes=2, ntasks_per_node=2, env_vars={"PYTHONPATH": str(tmp_path)})

    log = next(tmp_path.rglob("log-*.out")).read_text()
    assert state == "COMPLETED", log
    assert all(f"nemo-overlap: {node}: llama3_70b_perf on 2 x 2 cpu, fp32: PP2 VP2 DP2" in log for node in ("n1", "n2"))
    losses = [float(loss) for loss in re.findall(r"loss: ([\d.]+)", log)]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 1
    assert "plugin-missing" not in log


def test_the_example_submits_from_a_laptop(cluster, tmp_path, monkeypatch):
    job = Job(cluster, tmp_path)
    cluster.install(everywhere="b200")
    with sshd(tmp_path, job.env) as login:
        monkeypatch.setenv("PATH", f"{tmp_path}/client:{os.environ['PATH']}")
        options = [f"--{name}={value}" for name, value in login.items()]
        monkeypatch.setattr(
            sys, "argv", ["example", "--account=test", "--nodes=4", f"--job-dir={tmp_path}/remote", *options]
        )
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(ROOT / "examples/slurm_experiment.py"), run_name="__main__")

    assert not ended.value.code
    assert [task["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] for task in job.tasks] == ["32"] * 32
    assert job.tasks[0]["env"]["PYTHONPATH"].startswith(f"{tmp_path}/remote/")
