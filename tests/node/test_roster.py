import os
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_overlap.node import roster
from nemo_overlap.node.agreement import Vote
from nemo_overlap.node.hosts import expected_nodes
from nemo_overlap.node.roster import Roster
from nemo_overlap.plan.findings import JobError

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("listed", "nodes"),
    [
        ("n1", ["n1"]),
        ("gpu[08-10,12],login", ["gpu08", "gpu09", "gpu10", "gpu12", "login"]),
        ("r[1-2]-n[9-10].ib", ["r1-n9.ib", "r1-n10.ib", "r2-n9.ib", "r2-n10.ib"]),
        ("", []),
    ],
)
def test_slurms_lists_of_nodes(monkeypatch, listed, nodes):
    monkeypatch.setenv("SLURM_STEP_NODELIST", listed)
    assert expected_nodes() == nodes


def boot_all(folder, monkeypatch, nodes, gpu_of):
    """Returns each task's error, and how many entries they read or wrote in all."""
    monkeypatch.setenv("SLURM_STEP_NODELIST", f"n[1-{nodes}]")
    monkeypatch.setattr(roster, "_WAIT_FOR_THE_REST_S", 0)
    touched, errors = [], []

    def counted(call, entries):
        return lambda *arguments, **keywords: touched.append(entries) or call(*arguments, **keywords)

    with monkeypatch.context() as patch:
        for name, entries in dict(symlink=1, readlink=1, mkdir=1, stat=1, listdir=nodes, scandir=nodes).items():
            patch.setattr(os, name, counted(getattr(os, name), entries))
        for number in range(1, nodes + 1):
            try:
                Roster(folder).join(Vote(gpu_of(number), gpu_of(number), f"n{number}"))
            except JobError as problem:
                errors.append(str(problem))
    return errors, sum(touched)


@pytest.mark.parametrize(
    "gpu_of", [lambda _: "h100", lambda number: ("b200", "h100")[number % 2]], ids=["same", "mixed"]
)
def test_the_traffic_for_each_node_does_not_grow_with_the_job(tmp_path, monkeypatch, gpu_of):
    small, large = (boot_all(tmp_path / str(nodes), monkeypatch, nodes, gpu_of)[1] / nodes for nodes in (16, 256))
    assert 1 < large < 1.1 * small


def test_stray_files_change_nothing(tmp_path, monkeypatch):
    (tmp_path / "nodes").mkdir()
    for stray in (".nfs0001", "nodes/.nfs0002", "nodes/n1~"):
        (tmp_path / stray).touch()
    [said], _ = boot_all(tmp_path, monkeypatch, 3, lambda number: "b200" if number == 3 else "h100")
    assert "b200 (plan b200) on n3; h100 (plan h100) on n1, n2." in said


def test_a_folder_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert boot_all(tmp_path / "file/roster", monkeypatch, 2, str)[0] == []


FIRST_TASK = """
import os, sys
from pathlib import Path
from nemo_overlap.node.agreement import Vote
from nemo_overlap.node.boot import say
from nemo_overlap.node.roster import Roster

roster = Roster(Path(sys.argv[1]))
for node in sys.argv[2:]:
    roster.join(Vote("h100", "plan", node))
roster.call_the_roll(1, say)
os.wait()
"""


@pytest.mark.parametrize(("arrived", "named"), [("n1 n3", "has not started on n2, n4."), ("n1 n2 n3 n4", None)])
def test_the_roll_call_names_the_late_nodes_and_then_ends(tmp_path, arrived, named):
    done = subprocess.run(
        [sys.executable, "-c", FIRST_TASK, tmp_path, *arrived.split()],
        env=os.environ | {"SLURM_STEP_NODELIST": "n[1-4]"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0
    assert named in done.stderr if named else done.stderr == ""
