"""examples/compare_on_slurm.py, with rehearsals in place of jobs on GPUs."""

import argparse
import json
import os
import runpy

import pytest

from nemo_overlap import PerfEnvPlugin, recipes
from nemo_overlap.report.runs import OUTCOME_FILE, RECORD_FILE
from tests.support.commands import BIN, ROOT

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("nemorun_home")]
example = argparse.Namespace(**runpy.run_path(str(ROOT / "examples/compare_on_slurm.py")))


def test_three_jobs_train_and_give_one_table(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", f"{BIN}:{cluster.login_path}:{os.environ['PATH']}")
    cluster.install(everywhere="h100")
    keys = ["rehearse=True", "num_gpus_per_node=2", "pp=1", "max_steps=5"]
    call = ["llama3_8b_perf", *keys, "--account", "test", "--dir", str(tmp_path / "runs")]

    status = example.main(call)

    logs = {path.parent.name: path.read_text() for path in tmp_path.rglob("log-*.out")}
    assert status == 0, logs
    rows = {row.split()[0]: row.split()[1:] for row in capsys.readouterr().out.splitlines()[-3:]}
    assert list(rows) == ["off", "stock", "ours"]
    for variant, (device, step_s, _, mfu, _) in rows.items():
        [outcome] = (tmp_path / "runs" / variant).rglob(OUTCOME_FILE)
        assert (device, step_s, mfu) == ("cpu", f"{json.loads(outcome.read_text())['step_s']:.3f}", "-")
        assert outcome.with_name(RECORD_FILE).exists() == (variant == "ours")
        assert ("asynchronous gradient reduce-scatters" in logs[variant]) == (variant != "off")

    with pytest.raises(SystemExit):  # old results must not pass for new ones
        example.main(call)
    outcome.unlink()
    assert example.main([*call, "--table-only"]) == 1
    assert "ours    no result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "gpu"), [("llama3_70b_perf", "h100"), ("llama3_70b_perf", "b200"), ("llama3_8b_perf", "h100")]
)
def test_on_gpus_the_three_jobs_pass_the_checks_with_one_layout(name, gpu, tmp_path):
    options = argparse.Namespace(account="a", partition=None, time="00:30:00", image="nemo.sqsh", dir=tmp_path)
    plans = {}
    for variant in example.VARIANTS:
        recipe = example.recipe_for(variant, getattr(recipes, name), {"gpu": gpu, "dir": str(tmp_path)})
        plans[variant] = PerfEnvPlugin().preview(recipe, example.executor_for(recipe, options))
        assert plans[variant].ok, plans[variant].findings
    assert plans["off"].layout == plans["stock"].layout == plans["ours"].layout
    assert not any(value is True for key, value in plans["off"].settings.items() if "overlap" in key)
    assert plans["stock"].settings["tp_comm_overlap"] == (plans["ours"].layout.tp > 1)
