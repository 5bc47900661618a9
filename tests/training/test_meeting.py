"""The ranks' first meeting, between real processes that have loopback as their only network."""

import os
import shlex
import subprocess

import pytest

from tests.support.commands import BIN, ROOT
from tests.support.loopback import isolated

pytestmark = pytest.mark.ranks

RANK = f"{BIN}/python {ROOT}/tests/support/meeting.py"


def together(*commands):
    """Runs the commands side by side. Returns their statuses and output."""
    lines = [*(f"({each} >&2; echo $?) &" for each in commands), "wait"]
    done = subprocess.run(
        [*isolated(), "bash", "-c", "\n".join(lines)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    return done.stdout.split(), done.stderr


def test_after_a_restart_inside_the_job_the_ranks_meet_again(tmp_path):
    agent = (
        f"{BIN}/torchrun --nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --rdzv-id=1 "
        f"--local-addr=127.0.0.1 --no-python {RANK} {shlex.quote(str(tmp_path))} 120 fail-once"
    )
    statuses, said = together(agent, agent)
    assert statuses == ["0", "0"], said
    assert sorted(file.read_text() for file in tmp_path.glob("met-*-1")) == ["0", "1"]  # each agent has its own count


def task(rank, folder):
    slurm = dict(JOB_ID=1, JOB_NAME="test", NTASKS=3, NTASKS_PER_NODE=1, PROCID=rank, STEP_NODELIST="n[1-3]")
    variables = " ".join(f"SLURM_{name}={shlex.quote(str(value))}" for name, value in slurm.items())
    return f"{variables} SLURMD_NODENAME=n{rank + 1} MASTER_ADDR=127.0.0.1 {RANK} {shlex.quote(str(folder))} 5"


@pytest.mark.parametrize(
    ("arriving", "said"),
    [(0, "2 of 3 ranks did not arrive within 5 s, on n2, n3."), (1, "Rank 0, on 127.0.0.1, did not answer")],
)
def test_those_who_never_arrive_are_named(tmp_path, arriving, said):
    statuses, output = together(task(arriving, tmp_path))
    assert statuses == ["1"]
    assert f"error [node-missing] {said}" in output
