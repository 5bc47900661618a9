"""Runs the commands of docs/tutorial.md, in order. `make test-install` runs those that install."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.commands import BIN, ROOT
from tests.support.container import EXAMPLE_IMAGE

pytestmark = pytest.mark.ranks

PAGE = (ROOT / "docs/tutorial.md").read_text()
IMAGE = "/images/for-the-tutorial.sqsh"
GIT_USER = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
NEXT = "--- next block ---"


def test_the_tutorial(cluster, tmp_path):
    (examples := tmp_path / "checkout/examples").mkdir(parents=True)
    workspace = (ROOT / "examples/workspace.py").read_text()
    (examples / "workspace.py").write_text(workspace.replace(EXAMPLE_IMAGE, IMAGE))
    cluster.containers.add_image(IMAGE, sys.prefix)
    # The real job must queue and never start, since there is no GPU to train on. The test cluster has 8 nodes.
    blocks = [block.replace("nodes=16", "nodes=8") for block in re.findall(r"(?s)```bash\n(.*?)```", PAGE)]
    blocks = [block.replace(" /runs/", f" {cluster.containers.on_host('/runs')}/") for block in blocks]
    blocks = [f"export SBATCH_HOLD=1\n{block}" if "run.detach" in block else block for block in blocks]
    hold = tmp_path / "bin/sbatch"
    hold.parent.mkdir()
    hold.write_text(f'#!/bin/sh\nexec {cluster.login_path}/sbatch ${{SBATCH_HOLD:+--hold}} "$@"\n')
    hold.chmod(0o755)
    env = {"PATH": f"{hold.parent}:{BIN}:{cluster.login_path}:{os.environ['PATH']}", "NEMORUN_HOME": f"{tmp_path}/home"}

    done = subprocess.run(
        ["bash", "-ec", f"echo '{NEXT}'\n".join(blocks)],
        cwd=examples.parent,
        env=os.environ | GIT_USER | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1100,
    )
    state = cluster.state(cluster.last_job() or "0")
    cluster.ask("scancel", cluster.last_job() or "0")
    assert done.returncode == 0, done.stdout
    _, rehearse, explain, real, preflight, trial, _, status, report, tune = map(str.strip, done.stdout.split(NEXT))

    project, losses = tmp_path / "my-training", [float(loss) for loss in re.findall(r"loss: ([\d.]+)", rehearse)]
    assert (len(losses), round(losses[0], 1), losses[-1] < 3.5) == (20, 5.5, True)
    assert len(rehearse.splitlines()) < 40 < len((project / "rehearsal.log").read_text().splitlines())
    assert "Needs a GPU" in rehearse
    assert explain.startswith("The job can run") and "GPU-hours" in real
    assert preflight.startswith("The job passed its preflight")
    assert ("step 20/20" in trial, state) == (True, "PENDING")
    assert status.splitlines()[0].endswith("finished")
    assert "of the communication was hidden" in report
    page = (project / "report.html").read_text()
    assert all(text in page for text in ("<figcaption>Loss", "A save at step 10", "stage 1, "))
    assert "GPU-hours" in tune
