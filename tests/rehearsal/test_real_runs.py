"""Checkpoints, resubmissions, hangs and seeds, on real CPU ranks."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist
from megatron.core.dist_checkpointing.strategies.filesystem_async import _get_write_results_queue

from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.recipes import llama3_70b_perf, mixtral_8x7b_perf
from nemo_overlap.run_files import RECORD_FILE, REQUEUE_MARKER_VARIABLE
from nemo_overlap.status.flight_recorder import find_hang
from nemo_overlap.training import requeue
from tests.support.training import STEPS, adding, submitted, train
from tests.support.waiting import wait_for

pytestmark = pytest.mark.ranks

FAILED = "of the rehearsal ended with status"


@pytest.fixture(scope="module")
def unbroken():
    return train(llama3_70b_perf, deterministic=True, seed=7)


def saving(folder, edit=None, **keys):
    return train(llama3_70b_perf, edit, **dict(dir=folder, save_every=2, deterministic=True, seed=7) | keys)


def saved_steps(folder):
    return [checkpoint.step for checkpoint in whole_checkpoints(folder / "llama3_70b_perf")]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_saves(trainer):
    trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)


def kill_between_steps(trainer, *_):
    wait_for_saves(trainer)
    if trainer.global_step == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_during_a_save(trainer, *_):
    if trainer.global_step == 4:  # its save has started, and nobody has finalised it
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for_saves(trainer)


@pytest.mark.parametrize("kill", [kill_between_steps, kill_during_a_save])
def test_a_killed_run_resumes_to_the_same_losses(tmp_path, unbroken, kill):
    with pytest.raises(RuntimeError, match=FAILED):
        saving(tmp_path, adding(on_train_batch_start=kill))
    assert saved_steps(tmp_path) == [2]
    assert bool(list(tmp_path.rglob("*-unfinished"))) == (kill is kill_during_a_save)

    resumed = saving(tmp_path)
    assert (resumed.losses, resumed.norms) == (unbroken.losses[2:], unbroken.norms[2:])


def test_sigterm_saves_and_a_larger_resubmission_keeps_the_mathematics(tmp_path, unbroken, monkeypatch, output):
    def preempt(trainer, *_):
        wait_for_saves(trainer)
        dist.barrier()  # until rank 0 has marked the checkpoint whole
        if (trainer.global_step, trainer.global_rank) == (2, 3):
            assert saved_steps(tmp_path) == [2]
            workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
            subprocess.run(f"kill -TERM {workers} {os.getpid()}", shell=True, check=True)  # from outside, to all

    def with_a_worker(recipe):
        recipe.data.num_workers = 1
        adding(on_train_batch_start=preempt)(recipe)

    monkeypatch.setenv(REQUEUE_MARKER_VARIABLE, str(tmp_path / "requeue"))
    first = saving(tmp_path, with_a_worker, bucket_size=5000, global_batch_size=16)
    assert first.losses == pytest.approx(unbroken.losses[:3], rel=1e-5)
    assert saved_steps(tmp_path) == [2, 3]
    assert (tmp_path / "requeue").exists()
    assert output().count("did not say when this job ends") == 1

    # Twice the DP, and none of the keys: not the seed, the step count, the batch or the bucket size.
    again = llama3_70b_perf(rehearse=True, dir=tmp_path, save_every=100, num_gpus_per_node=8)
    resumed = submitted(again, monkeypatch)
    assert resumed.losses == pytest.approx(unbroken.losses[3:], rel=1e-5)
    record = json.loads((tmp_path / "llama3_70b_perf" / RECORD_FILE).read_text())
    assert (record["plan"]["layout"]["dp"], record["plan"]["settings"]["bucket_size"]) == (4, 5000)
    assert (record["mathematics"]["seed"], record["mathematics"]["max_steps"]) == (7, STEPS)
    assert record["versions"]["megatron-core"].startswith("0.15")


@pytest.mark.parametrize("end", ["teardown", "exit", "kill"])
def test_the_checkpoint_queue_outlives_sigterm_but_not_its_rank(end):
    ours, theirs = multiprocessing.Pipe()

    def rank():
        saver, trainer = requeue.SaveBeforeStop(lead_s=0), SimpleNamespace(checkpoint_callback=True)
        saver.setup(trainer, None, "fit")
        _get_write_results_queue().put("a result")
        theirs.send(multiprocessing.active_children()[0].pid)
        theirs.recv()
        theirs.send(_get_write_results_queue().get())
        if end == "teardown":
            saver.teardown(trainer, None, "fit")
        if end != "exit":
            signal.pause()

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    try:
        wait_for(ours.poll, "the queue", 60)
        queue = psutil.Process(ours.recv())
        queue.terminate()
        ours.send("signalled")
        wait_for(lambda: ours.poll() or process.exitcode, "the result", 60)
        assert ours.poll() and ours.recv() == "a result"
        if end == "kill":
            process.kill()
        wait_for(lambda: has_ended(queue), "the queue's end", 60)
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("lightning_restores_first", [True, False])
def test_after_a_fit_sigterm_is_not_left_to_a_handler_of_that_fit(lightning_restores_first):
    saver, trainer = requeue.SaveBeforeStop(lead_s=0), SimpleNamespace(is_global_zero=True)
    before = signal.signal(signal.SIGTERM, lightnings := lambda *_: None)
    try:
        saver.on_train_start(trainer, None)
        if lightning_restores_first:
            signal.signal(signal.SIGTERM, before)
        saver.teardown(trainer, None, "fit")
        assert signal.getsignal(signal.SIGTERM) == (before if lightning_restores_first else lightnings)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_benchmark_neither_resumes_nor_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    saving(tmp_path, num_gpus_per_node=1, max_steps=2)
    before = {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".txt"
    }  # NeMo's logs stay open
    assert not any(b"a-secret" in content for content in before.values())

    assert len(train(llama3_70b_perf, dir=tmp_path, num_gpus_per_node=1, max_steps=3).losses) == 3
    assert {path: path.read_bytes() for path in before} == before
    assert len(list(tmp_path.rglob("checkpoints"))) == 1


def test_a_full_folder_does_not_stop_training(monkeypatch, output):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert len(train(llama3_70b_perf, num_gpus_per_node=1, max_steps=2).losses) == 2
    assert "record-not-written" in output()


def test_a_stopped_rank_ends_the_others_and_leaves_evidence(tmp_path, monkeypatch):
    def stall(trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 0:
            time.sleep(4)  # longer than the step timeout, which does not hold yet
        if trainer.global_rank == 1 and trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGSTOP)

    def slow_save(trainer, *_):
        time.sleep(4 * trainer.global_rank)

    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "dumps/rank_"))
    edit = adding(on_train_batch_start=stall, on_save_checkpoint=slow_save)
    with pytest.raises(RuntimeError, match=f"Rank 0 {FAILED} 1"):
        saving(tmp_path, edit, num_gpus_per_node=2, pp=1, step_timeout_s=3)
    assert list(tmp_path.rglob("step=2"))  # it got past the slow start and the slow save
    assert find_hang(tmp_path / "dumps").ranks == (1,)


def test_a_seed_repeats_a_run_to_the_bit_and_another_does_not(unbroken):
    assert train(llama3_70b_perf, deterministic=True, seed=7).ranks == unbroken.ranks
    assert train(llama3_70b_perf, num_gpus_per_node=1, seed=8).losses[0] != pytest.approx(unbroken.losses[0], rel=1e-5)


def test_replicas_share_their_random_streams_and_stages_do_not(unbroken):
    first_stage, its_replica, second_stage, _ = (rank["random"] for rank in unbroken.ranks)
    assert first_stage == its_replica
    assert all(ours != theirs for ours, theirs in zip(first_stage, second_stage, strict=True))


def test_the_collector_rests_during_training_only(unbroken):
    assert all(rank["collecting"] == [False] * STEPS + [True] for rank in unbroken.ranks)


def test_clipping_is_the_same_in_every_layout():
    def clip_hard(recipe):
        recipe.optim.config.clip_grad = 0.1
        recipe.optim.config.adam_eps = 1.0  # or Adam would cancel the scale out

    def run(**layout):
        return train(mixtral_8x7b_perf, clip_hard, **dict(max_steps=3, lr=1, num_gpus_per_node=2, pp=1, ep=1) | layout)

    one_rank = run(num_gpus_per_node=1)
    assert min(one_rank.norms) > 0.1
    for layout in ({}, {"tp": 2}, {"pp": 2}, {"ep": 2}):
        spread = run(**layout)
        assert spread.norms == pytest.approx(one_rank.norms, rel=1e-3), layout
        assert spread.losses == pytest.approx(one_rank.losses, rel=1e-4), layout
