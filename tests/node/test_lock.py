"""One job at a time, between real processes. Another node is a claim that names another host."""

import json
import multiprocessing
import os
import signal
import time

import psutil
import pytest

from nemo_overlap.node import boot, lock
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError
from tests.support.plans import job_and_request
from tests.support.waiting import wait_for

pytestmark = pytest.mark.quick

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _quick_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_S", 0.05)


@pytest.fixture
def start():
    """Starts a job that tries to take a folder, and stays. Returns its process, and a way to hear how that went."""
    started = []

    def start_job(folder, at_once=None, **env):
        ours, theirs = FORK.Pipe()

        def job():
            os.environ.update(env)
            if at_once:
                at_once.wait()
            try:
                lock.acquire(folder)
                theirs.send("held")
            except JobError as problem:
                theirs.send(problem.findings[0].code)
            signal.pause()

        started.append(FORK.Process(target=job))
        started[-1].start()
        return started[-1], lambda: ours.poll(120) and ours.recv()

    yield start_job
    for process in started:
        process.kill()
        process.join()


def holding(start, folder, **env):
    process, word = start(folder, **env)
    assert word() == "held"
    return process


def on_another_node(folder, silent_for=0, **fields):
    """Rewrites the first claim, in place, as if it had been made on another node."""
    claim = folder / "lock/1"
    claim.parent.mkdir(exist_ok=True)
    claim.write_text(json.dumps(lock.Holder("far", 7, pid_space="far")._replace(**fields)._asdict()))
    os.utime(claim, (time.time() - silent_for,) * 2)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(lock, "time", type("Clock", (), {"time": time.time, "monotonic": time.monotonic}))


def test_a_second_job_is_refused_by_name_and_writes_nothing(tmp_path, start):
    first = holding(start, tmp_path, SLURM_JOB_ID="41")
    assert (lock.holder(tmp_path).pid, lock.holder(tmp_path).slurm_job_id) == (first.pid, "41")
    before = snapshot(tmp_path)
    with pytest.raises(JobError, match=rf"folder-in-use.* Slurm job 41 \(process {first.pid} on"):
        lock.acquire(tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("after_a_death", [False, True])
def test_of_jobs_that_start_at_once_exactly_one_gets_the_folder(tmp_path, start, after_a_death):
    if after_a_death:
        on_another_node(tmp_path, silent_for=3600)
    at_once = FORK.Barrier(6)
    words = [start(tmp_path, at_once)[1] for _ in range(6)]
    assert sorted(word() for word in words) == ["folder-in-use"] * 5 + ["held"]


def test_a_holder_keeps_the_folder_while_it_is_busy_or_being_preempted(tmp_path, start):
    first = holding(start, tmp_path)
    on_another_node(tmp_path)
    touched = (tmp_path / "lock/1").stat().st_mtime
    wait_for(lambda: (tmp_path / "lock/1").stat().st_mtime != touched, "a heartbeat")
    [heartbeat] = psutil.Process(first.pid).children()
    heartbeat.terminate()
    os.kill(first.pid, signal.SIGSTOP)
    with pytest.raises(JobError, match="process 7 on far"):
        lock.acquire(tmp_path)


def test_a_killed_holder_frees_the_folder_for_other_nodes(tmp_path, start, no_waiting):
    first = holding(start, tmp_path)
    on_another_node(tmp_path)
    first.kill()
    wait_for((tmp_path / "lock/1.released").exists, "the release")
    assert lock.holder(tmp_path) is None
    lock.acquire(tmp_path).release()


def test_on_the_same_node_a_job_that_was_killed_whole_is_seen_to_be_dead(tmp_path, start, no_waiting):
    first = holding(start, tmp_path)
    psutil.Process(first.pid).children()[0].kill()
    first.kill()
    first.join()
    assert lock.holder(tmp_path) is None
    lock.acquire(tmp_path).release()


@pytest.mark.parametrize("content", [None, b"", b"\xff[", b'{"host": 1}'])
def test_a_dead_node_loses_the_folder_when_its_lease_ends(tmp_path, monkeypatch, content):
    on_another_node(tmp_path)
    if content is not None:
        (tmp_path / "lock/1").write_bytes(content)
    assert lock.holder(tmp_path).host == ("far" if content is None else "an unknown host")
    monkeypatch.setattr(lock, "LEASE_S", 0.3)
    began = time.monotonic()
    held = lock.acquire(tmp_path)
    assert time.monotonic() - began >= 0.3
    held.release()
    assert lock.holder(tmp_path) is None


def test_a_live_holder_is_not_robbed_where_the_clocks_differ(tmp_path, start, monkeypatch):
    holding(start, tmp_path)
    ahead = {"time": lambda: time.time() + 300, "monotonic": time.monotonic, "sleep": time.sleep}
    monkeypatch.setattr(lock, "time", type("Clock", (), ahead))
    with pytest.raises(JobError, match="folder-in-use"):
        lock.acquire(tmp_path)


def test_a_requeued_job_takes_over_at_once_but_another_step_of_it_does_not(tmp_path, start):
    holding(start, tmp_path, SLURM_JOB_ID="41")
    assert start(tmp_path, SLURM_JOB_ID="41")[1]() == "folder-in-use"
    assert start(tmp_path, SLURM_JOB_ID="42", SLURM_RESTART_COUNT="1")[1]() == "folder-in-use"
    requeued = holding(start, tmp_path, SLURM_JOB_ID="41", SLURM_RESTART_COUNT="1")
    assert lock.holder(tmp_path).pid == requeued.pid


def test_a_job_that_lost_the_folder_finds_out_and_cannot_release_its_successor(tmp_path, start, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    held = lock.acquire(tmp_path)
    held.require_held()
    successor = holding(start, tmp_path, SLURM_RESTART_COUNT="1")
    with pytest.raises(JobError, match=f"folder-taken.*process {successor.pid}"):
        held.require_held()
    held.release()
    assert lock.holder(tmp_path).pid == successor.pid


def test_the_boot_stage_refuses_a_submitted_job_but_not_any_command_under_exec(tmp_path, start, monkeypatch):
    holding(start, tmp_path / "llama3_70b_perf")
    monkeypatch.setattr(lock, "HEARTBEAT_S", 2)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    job, request = job_and_request(rehearse=True, dir=str(tmp_path), save_every=2)
    with pytest.raises(JobError, match="folder-in-use"):
        boot.boot(Task(job, request))
    boot.boot(Task(job, request, keys={}))


def test_a_folder_that_cannot_be_written_or_a_strange_claim_gives_a_plain_message(tmp_path):
    assert lock.holder(tmp_path / "nothing") is None
    (tmp_path / "file").touch()
    with pytest.raises(JobError, match=r"Cannot lock .*file/run"):
        lock.acquire(tmp_path / "file/run")
    on_another_node(tmp_path, host="far\x1b[2J")
    assert str(lock.holder(tmp_path)) == "process 7 on far[2J"
