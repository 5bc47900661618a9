"""What status says of folders in each state."""

import builtins
import io
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from nemo_overlap.cli.main import main
from nemo_overlap.node import lock
from nemo_overlap.node.attempts import LAUNCH_VARIABLE, Cause, End, LateNodes, begin_attempt, process_space
from nemo_overlap.status.closing import last_words
from nemo_overlap.status.reading import read_status
from tests.status.folders import attempt_in, slurm_ends
from tests.support.commands import ROOT

pytestmark = pytest.mark.quick

STORED = ROOT / "tests/stored"


def save(folder, *steps):
    for step in steps:
        (folder / f"checkpoints/step={step}").mkdir(parents=True)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_running_job_against_its_plan(tmp_path, status):
    speed = dict(step_s=60.0, planned_step_s=54.0, tokens_per_s_per_gpu=900.0, planned_tokens_per_s_per_gpu=1000.0)
    attempt_in(tmp_path, step=1200, max_steps=12_000, loss=1.93, training_s=800.0, **speed)
    save(tmp_path, 1000, 1200)
    before, found = files_in(tmp_path), status(tmp_path)
    assert (found["format"], found["state"], found["exit"], found["findings"]) == (1, "running", 0, [])
    assert (found["step"], found["checkpoints"], found["time_left_s"]) == (1200, [1000, 1200], 10_800 * 60)
    for said in ("1,200 of 12,000 (10%)", "Loss 1.9300", "reaches 90% of that", "7.5 days", "Training 80% of"):
        assert said in found["text"]
    assert files_in(tmp_path) == before


def test_lost_steps_and_the_queue_are_no_training(tmp_path, status):
    first, progress = begin_attempt(tmp_path, 0.0, saves=True)
    first.write(replace(progress, step=100, timed_steps=100, training_s=800.0, loss=2.0, updated=900.0))
    first.write(End(1000.0))
    attempt_in(tmp_path, saves=False)  # a benchmark in between
    second, progress = begin_attempt(tmp_path, 5000.0, saves=True)
    progress.resume_at(75)
    second.write(replace(progress, updated=5200.0, ending="stopped"))
    found = status(tmp_path)
    assert [found[key] for key in ("restarts", "running_s", "training_share", "loss")] == [1, 1200, 0.5, None]


def test_a_benchmark_does_not_hide_the_run_whose_folder_it_shares(tmp_path, status):
    attempt_in(tmp_path, step=70, ending="stopped")
    save(tmp_path, 70)
    attempt_in(tmp_path, saves=False, version="today", step=50, ending="finished")
    (tmp_path / "today").mkdir()
    assert (status(tmp_path)["step"], status(tmp_path / "today")["step"]) == (70, 50)


@pytest.mark.parametrize(
    ("left", "code"), [(dict(nan_since=90), "loss-not-finite"), (dict(last_step_at=time.time() - 900), "run-stalled")]
)
def test_a_running_job_in_trouble(tmp_path, status, left, code):
    attempt_in(tmp_path, **left)
    found = status(tmp_path)
    assert (found["state"], [finding["code"] for finding in found["findings"]]) == ("running", [code])


def test_on_the_same_machine_a_death_shows_at_once(tmp_path, status):
    with subprocess.Popen(["true"]) as gone:
        attempt_in(tmp_path, process_space=process_space(), pid=gone.pid)
    assert status(tmp_path)["state"] == "failed"


def test_the_lock_shows_a_job_that_is_starting_or_frozen(tmp_path, status):
    attempt = attempt_in(tmp_path, notes=[(1, "exception")], silent_s=5)
    held = lock.acquire(tmp_path)
    try:
        assert (status(tmp_path)["state"], status(tmp_path)["cause"]) == ("running", None)
        attempt.write(replace(attempt.progress(), updated=time.time()))  # it is the holder that has failed
        assert status(tmp_path)["state"] == "failed"
    finally:
        held.release()


def test_a_folder_that_is_being_written(tmp_path, status):
    attempt = attempt_in(tmp_path, ending="stopped")
    (tmp_path / "status/0002").mkdir()
    (tmp_path / "status/0002/.progress.json.0123").write_text('{"for')
    (attempt.folder / "failures/.17-rank1-nan.json.0123").touch()
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("stopped", 100)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 2}', '{"format": 1}', '{"format": 1, "started": 1, "updated": "\\u001b[2J"}']
)
def test_a_damaged_file_is_named_and_stops_no_job(tmp_path, status, content):
    (attempt_in(tmp_path).folder / "progress.json").write_text(content)
    save(tmp_path, 40)
    found = status(tmp_path)
    assert (found["step"], "\x1b" in found["text"]) == (40, False)
    assert f"[bad-status-file] Cannot read {tmp_path}/status/0001/progress.json" in found["text"]
    assert begin_attempt(tmp_path, 0.0, saves=True)[0].folder.name == "0002"


@pytest.mark.parametrize("name", ["cause.json", "end.json"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_a_failure_still_shows_without_the_jobs_own_summary(tmp_path, status, name, is_missing):
    folder = shutil.copytree(STORED / "status_format_1", tmp_path / "run")
    path = folder / "status/0001" / name
    path.unlink() if is_missing else path.write_text("")
    found = status(folder)
    assert (found["state"], found["cause"]["ranks"]) == ("failed", [3])
    assert (f"Cannot read {path}" in found["text"]) != is_missing


def test_a_damaged_file_is_named_where_nothing_else_tells_of_the_run(tmp_path, capsys):
    (attempt_in(tmp_path).folder / "progress.json").write_text("")
    assert main(["status", str(tmp_path)]) == 2
    assert "progress.json" in capsys.readouterr().err


def test_a_restart_does_not_hide_the_failure_before_it(tmp_path, status):
    failed = attempt_in(tmp_path)
    failed.write(Cause("kill", "Rank 5 on n2 was killed.", ""))
    failed.write(End(time.time()))
    attempt_in(tmp_path, ending="stopped")
    attempt_in(tmp_path, step=200)
    assert "Restarts 2 Last failure After step 100: Rank 5 on n2 was killed." in status(tmp_path)["text"]
    attempt_in(tmp_path)
    assert status(tmp_path)["last_failure"].startswith("After step 200: The job ended without a summary")


def test_the_files_that_are_opened_do_not_grow_with_the_ranks_or_the_restarts(tmp_path, monkeypatch):
    def opened(ranks, restarts):
        folder, paths = tmp_path / str(ranks), []
        for _ in range(restarts):
            begin_attempt(folder, 0.0, saves=True)
        attempt_in(folder, nodes=["n1"] * ranks, notes=[(rank, "out_of_memory") for rank in range(ranks)])
        with monkeypatch.context() as patch:
            for module in (io, builtins):
                patch.setattr(module, "open", lambda *a, real=open, **k: paths.append(a[0]) or real(*a, **k))
            assert read_status(folder).cause.ranks == [0]
        return len(paths)

    assert 3 < opened(2, 1) == opened(128, 30)


def test_it_imports_nothing_that_a_jobs_image_may_lack(tmp_path):
    attempt_in(tmp_path)
    code = (
        "import sys, nemo_overlap.status.closing; from nemo_overlap.cli.main import main; main(sys.argv[1:]); "
        "sys.exit(', '.join({'torch', 'nemo', 'numpy', 'msgspec', 'psutil'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code, "status", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_wrong_path_gets_a_way_out(tmp_path, capsys):
    attempt_in(tmp_path / "llama")
    assert [main(["status", str(path)]) for path in (tmp_path, tmp_path / "none")] == [2, 2]
    said = capsys.readouterr().err
    assert f"Name one of the runs in it: {tmp_path}/llama." in said
    assert "No such file or directory" in said


class TestStoredFolders:
    def test_of_this_release(self, status):
        found = status(STORED / "status_format_1")
        assert [found[key] for key in ("state", "step", "max_steps", "restarts")] == ["failed", 2, 6, 0]
        assert [found["cause"][key] for key in ("kind", "ranks", "nodes")] == ["hang", [3], ["n1"]]

    @pytest.mark.parametrize(("behind", "state"), [(0, "finished"), (1, "stopped")])
    def test_of_the_first_release(self, tmp_path, status, behind, state):
        shutil.copy(STORED / "format_1/overlap_run.json", tmp_path)
        steps = json.loads((tmp_path / "overlap_run.json").read_text())["mathematics"]["max_steps"]
        (tmp_path / "overlap_outcome.json").write_text(json.dumps(dict(format=1, last_step=steps - behind, step_s=2)))
        found = status(tmp_path)
        assert [found[key] for key in ("state", "step", "time_left_s")] == [state, steps - behind, 2 * behind]

    def test_whose_dumps_count_only_if_the_run_has_not_started_since(self, tmp_path, status):
        shutil.copy(STORED / "format_1/overlap_run.json", tmp_path)
        dump = tmp_path / "flight_recorder/rank_0"
        dump.parent.mkdir()
        dump.write_bytes(b"\x80\x02}")  # cut short
        assert status(tmp_path)["cause"]["kind"] == status(dump.parent)["cause"]["kind"] == "hang"
        os.utime(dump, (0, 0))
        assert status(tmp_path)["state"] == "stopped"


ROLL_CALL = """
import os, sys
from pathlib import Path
from nemo_overlap.node.agreement import Vote
from nemo_overlap.node.roster import Roster
from tests.support.waiting import wait_for

roster, late = Roster(Path(sys.argv[1], "roster")), Path(sys.argv[1], "run/status/late_nodes.json")
roster.join(Vote("h100", "plan", "n1"))
sys.modules[Roster.__module__]._FIRST_ROLL_CALL_S = 0.1
roster.call_the_roll(600, print, sys.argv[1] + "/run")
wait_for(late.exists, "the roll call")
if "arrives" in sys.argv:
    roster.join(Vote("h100", "plan", "n2"))
    os.wait()
"""


class TestALateNode:
    def call_the_roll(self, folder, *arguments):
        env = os.environ | {"SLURM_STEP_NODELIST": "n[1-2]", LAUNCH_VARIABLE: "7.0"}
        command = [sys.executable, "-c", ROLL_CALL, folder, *arguments]
        subprocess.run(command, env=env, cwd=ROOT, check=True, capture_output=True, timeout=60)

    def test_is_named_while_the_job_waits_and_once_it_has_failed(self, tmp_path, status, monkeypatch):
        folder = tmp_path / "run"
        attempt_in(folder, ending="stopped")
        self.call_the_roll(tmp_path)
        assert (status(folder)["state"], status(folder)["detail"]) == ("running", "It is waiting for n2.")
        monkeypatch.setenv(LAUNCH_VARIABLE, "7.0")
        assert "The job never started on node n2." in last_words(folder, True, time.time(), True, "")
        found = status(folder)
        assert [found["cause"]["kind"], found["cause"]["nodes"], found["step"]] == ["node_missing", ["n2"], 100]

    def test_that_arrives_leaves_no_trace(self, tmp_path):
        self.call_the_roll(tmp_path, "arrives")
        assert files_in(tmp_path / "run") == {}

    def test_has_failed_a_job_that_was_cancelled_for_it(self, tmp_path, status):
        (tmp_path / "log").write_text(slurm_ends())
        LateNodes(["n2"], [], time.time(), time.time() + 600, logs=[str(tmp_path / "log")]).write(tmp_path)
        assert status(tmp_path)["cause"]["nodes"] == ["n2"]


class TestAJobThatNeverTrained:
    CRASH = (
        "Traceback (most recent call last):\nImportError: libcuda.so\nsrun: error: n2: task 9: Exited with exit code 1"
    )
    HARMLESS = "Import of X from m failed with: Traceback (most recent call last):\nAttributeError: no X\n\n"

    @pytest.fixture(autouse=True)
    def _launch(self, tmp_path, monkeypatch):
        self.earlier = attempt_in(tmp_path)
        monkeypatch.setenv(LAUNCH_VARIABLE, "8.0")

    @pytest.mark.parametrize("log", ["error [folder-in-use] It is held.", CRASH])
    def test_leaves_no_trace_beside_a_job_that_runs(self, tmp_path, log):
        before = files_in(tmp_path)
        last_words(tmp_path, True, time.time(), True, log)
        assert files_in(tmp_path) == before

    def test_leaves_none_if_it_was_refused(self, tmp_path):
        self.earlier.write(End(time.time(), "stopped"))
        before = files_in(tmp_path)
        assert "did not start: error [another-run]" in last_words(tmp_path, True, 0, True, "error [another-run] No.")
        assert files_in(tmp_path) == before

    @pytest.mark.parametrize("before", ["", HARMLESS], ids=["alone", "after a missing optional import"])
    def test_shows_as_failed_if_it_crashed(self, tmp_path, status, before):
        self.earlier.write(End(time.time(), "stopped"))
        last_words(tmp_path, True, time.time(), True, before + self.CRASH)
        found = status(tmp_path)
        assert (found["cause"]["nodes"], found["step"], found["restarts"]) == (["n2"], 100, 1)
        assert "ImportError: libcuda.so" in found["cause"]["summary"]
