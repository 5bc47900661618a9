import copy
import dataclasses
import json
import sys

import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning.run import plugins as stock
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import JobError, PerfEnvPlugin
from nemo_overlap.node.boot import submitted_task
from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.plan.rules.variables import CONNECTIONS
from nemo_overlap.recipes import llama3_8b_perf, llama3_70b_perf
from tests.support.commands import BIN
from tests.support.submitting import REAL_DATA, batch_script, set_up, slurm


def test_it_takes_the_stock_arguments():
    assert {f.name for f in dataclasses.fields(stock.PerfEnvPlugin)} <= {
        f.name for f in dataclasses.fields(PerfEnvPlugin)
    }
    plugin = PerfEnvPlugin(layernorm_sm_margin=8, nccl_pp_comm_chunksize=4096, user_buffer_registration=True)
    request = set_up(recipe := llama3_70b_perf(), slurm(), plugin).request
    assert (request.layernorm_sm_margin, request.p2p_chunk_size) == (8, 4096)
    assert recipe.trainer.strategy.ddp.nccl_ub
    with pytest.raises(JobError, match="nccl_pp_comm_chunksize=1"):
        set_up(llama3_70b_perf(), slurm(), PerfEnvPlugin(nccl_pp_comm_chunksize=1))


@pytest.mark.parametrize(
    "executor",
    [
        slurm(
            container_image="image",
            container_mounts=["/a:/runs"],
            srun_args=["--mpi=pmix"],
            setup_lines="module load x",
        ),
        run.LocalExecutor(nodes=8),
    ],
    ids=["slurm", "local"],
)
def test_a_second_setup_changes_nothing(executor):
    executor.env_vars = {"TEXT": "it's $$5", CONNECTIONS: "1"}
    recipe, plugin = llama3_70b_perf(**REAL_DATA), PerfEnvPlugin(enable_vboost=True)
    plugin.setup(recipe, executor)
    once = copy.deepcopy((recipe, executor.to_config()))
    plugin.setup(recipe, executor)
    assert (recipe, executor.to_config()) == once


def test_the_batch_script_with_a_container_and_torchrun(nemorun_home):
    executor = slurm(container_image="image", container_env=["MINE"], launcher="torchrun", srun_args=["--mpi=pmix"])
    script = batch_script(llama3_70b_perf(), executor, nemorun_home, [PerfEnvPlugin()])
    assert "--mpi=pmix python /nemo_run/overlap_boot torchrun " in script
    assert f"--container-env MINE,{JOB_VARIABLE}," in script
    assert f"export {CONNECTIONS}" not in script  # the login node does not know it
    assert next(nemorun_home.rglob("overlap_boot/nemo_overlap/recipes/llama.py")).is_file()


def test_beside_nemos_other_plugins(nemorun_home, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a-secret")
    wandb = stock.WandbPlugin(name="test", logger_fn=wandb_logger)
    # NeMo's W&B plugin cannot dump the signal that its preemption plugin adds, so that one goes last.
    plugins = [stock.NsysPlugin(start_step=1, end_step=2), PerfEnvPlugin(), wandb, stock.PreemptionPlugin()]
    script = batch_script(llama3_70b_perf(), slurm(), nemorun_home, plugins)
    assert "overlap_boot nsys profile" in script
    assert "#SBATCH --signal=15@60" in script
    saved = repr(ZlibJSONSerializer().deserialize(next(nemorun_home.rglob("test_fn_or_script")).read_text()))
    assert all(name in saved for name in ("PreemptionCallback", "NsysCallback", "WandbLogger", "CommOverlapCallback"))


def wandb_logger(name):
    return llm.recipes.log.default.wandb_logger(project="test", name=name)


def test_a_leftover_stock_plugin_is_pointed_out_and_its_values_are_not_the_users(capsys):
    recipe, executor = llama3_70b_perf(), slurm()
    stock.PerfEnvPlugin().setup(recipe, executor)
    assert set_up(recipe, executor).request.env == {}
    assert "[stock-plugin]" in capsys.readouterr().err


def test_only_variables_that_we_manage_travel_with_the_task():
    executor = slurm(env_vars={"cuda_device_max_connections": "32", "HF_TOKEN": "a-secret"})
    assert set_up(llama3_70b_perf(), executor).request.env == {CONNECTIONS: "32"}


def test_the_executors_size_is_followed_unless_another_is_pinned():
    job = set_up(recipe := llama3_70b_perf(), slurm(nodes=32, ntasks_per_node=4)).job
    assert (job.gpus, recipe.trainer.num_nodes, recipe.trainer.devices, recipe.data.global_batch_size) == (
        128,
        32,
        4,
        256,
    )

    dotted = llama3_70b_perf()
    dotted.trainer.num_nodes = 8
    for pinned in (llama3_70b_perf(num_nodes=16), dotted, llm.llama3_8b.pretrain_recipe(num_nodes=16)):
        with pytest.raises(JobError, match=r"num_nodes=\d+, but the executor starts 2"):
            set_up(pinned, slurm(nodes=2))


@pytest.mark.parametrize(
    ("keys", "executor", "code"),
    [
        (dict(tp=3), {}, "heads-by-tp"),
        (dict(sharp=True), {}, "sharp-not-requested"),
        (dict(tp_comm_bootstrap_backend="mpi", gpu="h100"), dict(launcher="torchrun"), "mpi-under-torchrun"),
        (REAL_DATA, dict(container_image="image", container_mounts=["/runs:/other"]), "dir-not-kept"),
        (REAL_DATA | {"dir": "runs"}, {}, "dir-not-kept"),
    ],
)
def test_a_bad_job_is_refused_before_anything_is_changed(keys, executor, code):
    executor = slurm(**executor)
    with pytest.raises(JobError, match=rf"\[{code}\]"):
        set_up(llama3_70b_perf(**keys), executor)
    assert not executor.env_vars
    assert not executor.srun_args


def test_a_time_limit_that_saving_would_use_up(capsys):
    set_up(llama3_70b_perf(**REAL_DATA), slurm(time="10"))
    assert "[time-limit-short]" in capsys.readouterr().err
    set_up(llama3_70b_perf(**REAL_DATA), slurm(time="0-1"))
    assert "[time-limit-short]" not in capsys.readouterr().err


def test_each_task_of_a_group_boots_with_its_own_job(nemorun_home, monkeypatch):
    tasks = [llama3_70b_perf(), run.Script(inline="true"), llama3_8b_perf()]
    script = batch_script(tasks, slurm(), nemorun_home, [PerfEnvPlugin()])
    monkeypatch.setenv(JOB_VARIABLE, script.split(f"export {JOB_VARIABLE}=")[1].split()[0])
    commands = [line.split("overlap_boot ")[1].split() for line in script.splitlines() if "overlap_boot " in line]
    jobs = [submitted_task(words).job for words in commands]
    assert [job and job.recipe for job in jobs] == ["llama3_70b_perf", None, "llama3_8b_perf"]


@pytest.mark.parametrize(("gpu", "connections"), [("auto", None), ("b200", "32")])
def test_an_executor_without_a_boot_stage_is_told_what_it_loses(capsys, gpu, connections):
    executor = run.DockerExecutor(container_image="image", ntasks_per_node=8)
    set_up(llama3_8b_perf(gpu=gpu), executor)
    assert (executor.env_vars.get(CONNECTIONS), executor.env_vars["TORCH_NCCL_HIGH_PRIORITY"]) == (connections, "1")
    assert [name for name in executor.env_vars if name.startswith("NCCL_")] == []  # they would beat the site's
    assert (CONNECTIONS in capsys.readouterr().err) == (connections is None)


def test_the_local_executor_boots_before_anything_and_keeps_the_users_start_up_hook(nemorun_home, driver, tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b/sitecustomize.py").write_text(
        f"import os, sys\nseen = os.environ.get('{CONNECTIONS}'), 'torch' in sys.modules"
    )
    (tmp_path / "job.py").write_text(
        "import json, os, sitecustomize\n"
        f"json.dump([*sitecustomize.seen, os.environ['TEXT']], open({str(tmp_path / 'seen')!r}, 'w'))"
    )
    text = "a 'b' $$ $HOME; c ${app_id} $replica_id $$$"
    env = driver.answer("b200") | {"PYTHONPATH": str(tmp_path / "a b"), "TEXT": text}
    with run.Experiment("test", executor=run.LocalExecutor(env_vars=env), skip_status_at_exit=True) as experiment:
        experiment.add(run.Script(str(tmp_path / "job.py"), entrypoint=sys.executable), plugins=[PerfEnvPlugin(tp=2)])
        experiment.run()
    assert json.loads((tmp_path / "seen").read_text()) == ["32", False, text]


def test_a_local_recipe_runs_in_this_environment_unless_its_executor_names_another(monkeypatch):
    def path_for(task, **env):
        set_up(task, executor := run.LocalExecutor(env_vars=env))
        return executor.env_vars.get("PATH")

    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert path_for(llama3_8b_perf()) == f"{BIN}:/usr/bin:/bin"
    assert path_for(llama3_8b_perf(), PATH="/other/bin") == "/other/bin"
    assert path_for(run.Script(inline="true")) is None


@pytest.mark.parametrize(
    "executor",
    [
        slurm(nodes=1, container_image="registry.test#nvidia/nemo:25.09"),
        slurm(nodes=1, srun_args=["--container-image", "/images/nemo_26.02.sqsh"]),
        run.DockerExecutor(container_image="nvidia/nemo:26.02", ntasks_per_node=8),
    ],
    ids=["slurm", "srun_args", "docker"],
)
def test_an_image_that_cannot_train_is_refused_unless_it_was_repaired(executor, capsys):
    with pytest.raises(JobError, match=r"\[unsupported-image\].*Use nvidia/nemo:25.11"):
        set_up(llama3_8b_perf(), executor)
    assert not executor.env_vars
    set_up(llama3_8b_perf(), executor, PerfEnvPlugin(image_check=False))
    assert "warning [unsupported-image]" in capsys.readouterr().err


def test_each_recipe_of_a_group_is_held_against_its_own_image_and_a_script_against_none(nemorun_home):
    def add(*tasks):
        executors = [slurm(container_image=f"nvidia/nemo:{tag}") for tag in ("25.11", "26.02")]
        with run.Experiment(f"test{len(added)}") as experiment:
            added.append(experiment.add(list(tasks), executors, name="test", plugins=[PerfEnvPlugin()]))

    added = []
    add(llama3_70b_perf(), run.Script(inline="true"))
    with pytest.raises(JobError, match=r"The image nvidia/nemo:26.02"):
        add(run.Script(inline="true"), llama3_70b_perf())
    assert added == ["test"]
