"""Jobs on the releases of NeMo, NeMo-Run and Megatron that nemo:25.11 holds. `make test-image` runs these."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import nemo_run as run

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.emulator.te_source import SOURCE_VARIABLE, find_source
from nemo_overlap.recipes import llama3_70b_perf
from tests.support import preempt
from tests.support.commands import BIN, ROOT
from tests.support.project import commit_with_workspace
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
RELEASES = {"nemo": "2.6.0", "nemo_run": "0.7.0", "megatron.core": "0.15.0"}


def losses_in(log):
    return [float(loss) for loss in re.findall(r"step \d+/\d+  loss: ([\d.]+)", log)]


def check_training(log, job_folder, run_folder):
    """Returns what each of the four ranks saw."""
    assert all(f"nemo-overlap: {node}: llama3_70b_perf on 2 x 2 " in log for node in ("n1", "n2"))
    ranks = [json.loads(path.read_text()) for path in job_folder.rglob("rank-*.json")]
    assert len(ranks) == 4
    for imported in ranks:
        assert {name: imported[name][0] for name in RELEASES} == RELEASES
        assert Path(imported["nemo_overlap"][1]).is_relative_to("/nemo_run")  # the copy that the job shipped
    losses = losses_in(log)
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 1
    [checkpoint] = run_folder.glob("llama3_70b_perf/checkpoints/*-last")
    assert list(checkpoint.glob("weights/*.distcp"))
    return ranks


@contextlib.contextmanager
def following(arguments, env, folder, output):
    """Runs the `nemo` command in the background, because it follows its job to the end."""
    with output.open("w") as file:
        streams = dict(stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        process = subprocess.Popen([BIN / "nemo", *arguments], env=os.environ | env, cwd=folder, **streams)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_this_package_is_not_installed_there(image, cluster):
    look = "import importlib.util as u; print([bool(u.find_spec(name)) for name in ('nemo', 'nemo_overlap')])"
    assert cluster.ask("srun", f"--container-image={image}", "python", "-c", look) == "[True, False]"


def test_the_readmes_job_is_preempted_saves_and_finishes(image, cluster, tmp_path):
    # Lightning adds the callbacks that a distribution names, so the command needs no word about this one.
    (info := tmp_path / "project/preempt-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: preempt\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[lightning.pytorch.callbacks_factory]\nhold = preempt:AwaitPreemption\n")
    shutil.copy(preempt.__file__, info.parent)
    project = commit_with_workspace(info.parent)
    factory = "llama3_70b_perf(rehearse=True, dir='/runs/readme', max_steps=8, save_every=3)"
    size = [f"run.executor.{field}=2" for field in ("nodes", "ntasks_per_node", "gpus_per_node")]
    line = ["llm", "pretrain", "--factory", factory, "-y", "run.executor=cluster", *size]
    env = {"PATH": f"{cluster.login_path}:{os.environ['PATH']}", "NEMORUN_HOME": str(tmp_path / "home")}
    runs = cluster.containers.on_host("/runs/readme")
    earlier = cluster.last_job()

    with following(line, env, project, said := tmp_path / "said.txt") as nemo:
        wait_for(lambda: cluster.last_job() != earlier or nemo.poll() is not None, "the submission")
        job_id = cluster.last_job()
        assert job_id != earlier, said.read_text()
        cluster.while_running(job_id, lambda: any(runs.glob(f"*/{preempt.WAITING}")))
        assert [path.name for path in runs.glob("*/checkpoints/*-last")] == ["step=3-last"]
        cluster.preempt()
        state = cluster.final_state(job_id)
        status = nemo.wait(timeout=120)

    logs = [log.read_text() for log in sorted(tmp_path.rglob("log-*.out"))]
    assert state == "COMPLETED", logs
    assert [re.findall(r"step (\d)/8  loss", log) for log in logs] == [list("1234"), list("5678")], logs
    assert "saving and stopping after step 4, because it got SIGTERM" in logs[0]
    check_training("".join(logs), tmp_path, runs)
    assert status == 0, said.read_text()


def test_an_emulated_job_trains_there_with_the_users_variables(image, cluster, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{cluster.login_path}:{os.environ['PATH']}")
    monkeypatch.setenv("THEIRS", "the login shell's")
    recipe = llama3_70b_perf(rehearse=True, emulate=True, tp=2, dir="/results", max_steps=8, save_every=4)
    executor = run.SlurmExecutor(
        account="test",
        nodes=2,
        ntasks_per_node=2,
        exclusive=True,
        mem="0",
        time="01:00:00",
        container_image=image,
        container_mounts=[f"{tmp_path}:/results", f"{find_source()}:/opt/te:ro"],
        srun_args=["--no-container-mount-home"],
        packager=run.Packager(),
        env_vars={SOURCE_VARIABLE: "/opt/te", "OURS": "the user's"},
        poll_estimated_start_time=False,
    )
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)

    state = cluster.final_state(cluster.last_job())

    log = next(nemorun_home.rglob("log-*.out")).read_text()
    assert state == "COMPLETED", log
    ranks = check_training(log, nemorun_home, tmp_path)
    assert {(rank["env"]["OURS"], rank["env"]["THEIRS"]) for rank in ranks} == {("the user's", "the image's")}


def test_the_plugin_and_the_nemo_command_work_there_too(environment, tmp_path):
    site = tmp_path / "site"  # as after `pip install --no-deps`
    shutil.copytree(ROOT / "nemo_overlap", site / "nemo_overlap")
    (info := site / "nemo_overlap-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: nemo-overlap\nVersion: 0\n")
    (info / "entry_points.txt").write_text(metadata.distribution("nemo-overlap").read_text("entry_points.txt"))
    factory = "llama3_70b_perf(rehearse=True, max_steps=8, num_gpus_per_node=2)"

    done = subprocess.run(
        [environment / "bin/python", HERE / "submit_inside.py", "llm", "pretrain", "--factory", factory, "-y"],
        env=os.environ | {"PYTHONPATH": str(site), "NEMORUN_HOME": str(tmp_path / "home")},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )

    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    [script] = tmp_path.glob("home/**/*_sbatch.sh")
    assert re.search(r"--container-image nvidia/nemo:25.11 .* python /nemo_run/overlap_boot python", script.read_text())
    assert "[unsupported-version] NeMo-Run 0.7.0 cannot start a Slurm job without a container" in said
    losses = losses_in(said)
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 1
    assert "plugin-missing" not in said
