"""Jobs on the releases of NeMo, NeMo-Run and Megatron that nemo:25.11 holds. `make test-image` runs these."""

import json
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.commands import ROOT

HERE = Path(__file__).parent
RELEASES = {"nemo": "2.6.0", "nemo_run": "0.7.0", "megatron.core": "0.15.0"}
REHEARSALS = {
    "plain": {},
    "emulated": {"emulate": True, "tp": 2},
}


def losses_in(log):
    return [float(loss) for loss in re.findall(r"step \d+/\d+  loss: ([\d.]+)", log)]


def test_this_package_is_not_installed_there(image, tmp_path):
    done = subprocess.run([image / "bin/python", "-c", "import nemo_overlap"], cwd=tmp_path, capture_output=True)
    assert b"No module named 'nemo_overlap'" in done.stderr


@pytest.mark.parametrize("keys", REHEARSALS.values(), ids=REHEARSALS)
def test_a_job_from_here_trains_and_saves_there(keys, image, cluster, nemorun_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{cluster.login_path}:{os.environ['PATH']}")
    shutil.copy(HERE / "witness.py", tmp_path / "sitecustomize.py")
    recipe = llama3_70b_perf(rehearse=True, dir=tmp_path / "runs", max_steps=8, save_every=4, **keys)
    executor = run.SlurmExecutor(
        account="test",
        nodes=2,
        ntasks_per_node=2,
        time="01:00:00",
        packager=run.Packager(),
        env_vars={"PATH": f"{image}/bin:$PATH", "PYTHONPATH": str(tmp_path)},  # in place of a container
        poll_estimated_start_time=False,
    )
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(detach=True)

    state = cluster.final_state(cluster.last_job())

    log = next(nemorun_home.rglob("log-*.out")).read_text()
    assert state == "COMPLETED", log
    assert all(f"nemo-overlap: {node}: llama3_70b_perf on 2 x 2 " in log for node in ("n1", "n2"))
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("rank-*.json")]
    assert len(ranks) == 4
    for imported in ranks:
        assert {name: imported[name][0] for name in RELEASES} == RELEASES
        assert Path(imported["nemo_overlap"][1]).is_relative_to(nemorun_home)  # the copy that the job shipped
    losses = losses_in(log)
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 1
    [checkpoint] = tmp_path.glob("runs/llama3_70b_perf/checkpoints/*-last")
    assert list(checkpoint.glob("weights/*.distcp"))


def test_the_plugin_and_the_nemo_command_work_there_too(image, tmp_path):
    site = tmp_path / "site"  # as after `pip install --no-deps`
    shutil.copytree(ROOT / "nemo_overlap", site / "nemo_overlap")
    (info := site / "nemo_overlap-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: nemo-overlap\nVersion: 0\n")
    (info / "entry_points.txt").write_text(metadata.distribution("nemo-overlap").read_text("entry_points.txt"))
    factory = "llama3_70b_perf(rehearse=True, max_steps=8, num_gpus_per_node=2)"

    done = subprocess.run(
        [image / "bin/python", HERE / "submit_inside.py", "llm", "pretrain", "--factory", factory, "-y"],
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
