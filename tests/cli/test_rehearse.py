"""The tutorial's test has a rehearsal that runs to its end."""

import os
import signal
import subprocess

import pytest

from nemo_overlap.status.reading import read_status
from tests.support.commands import BIN

pytestmark = pytest.mark.ranks


def test_ctrl_c_ends_the_job_too(tmp_path):
    keys = ["num_gpus_per_node=1", f"dir={tmp_path}", "name=run", "save_every=9999", "max_steps=9999"]
    words = [BIN / "nemo-overlap", "rehearse", "llama3_8b_perf", *keys]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as shown:
        assert any(line.startswith("step 2/") for line in shown.stdout)
        os.killpg(shown.pid, signal.SIGINT)  # as a terminal does
        assert "Interrupted" in shown.stdout.read()
    assert shown.returncode == 1
    assert read_status(tmp_path / "run").state != "running"
