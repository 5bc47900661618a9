"""Runs that end in each way, on four CPU ranks: two pipeline stages of two replicas."""

import time

import nemo_run as run
import pytest

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.node.attempts import LAUNCH_VARIABLE
from nemo_overlap.node.probe import node_name
from nemo_overlap.plan.rules.variables import DUMP_FILE
from nemo_overlap.recipes import llama3_70b_perf
from nemo_overlap.status.closing import last_words
from nemo_overlap.status.reading import read_status
from tests.support.commands import ROOT, command
from tests.support.faults import AT_STEP, Fault
from tests.support.training import adding, train
from tests.support.waiting import wait_for

pytestmark = pytest.mark.ranks


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(DUMP_FILE, f"{tmp_path}/llama3_70b_perf/flight_recorder/rank_")
    return tmp_path / "llama3_70b_perf"


def fail(folder, kind, rank, **keys):
    """Returns what the launcher said."""

    def edit(recipe):
        recipe.trainer.callbacks.append(run.Config(Fault, kind, rank))
        recipe.trainer.strategy.ddp.check_for_nan_in_grad = True  # as on real data

    with pytest.raises(RuntimeError, match="of the rehearsal ended") as raised:
        train(llama3_70b_perf, edit, dir=folder.parent, **keys)
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "rank", "said"),
    [
        ("exception", 2, "(PP rank 1, DP rank 0) raised an exception: ConnectionResetError"),
        ("out_of_memory", 3, "(PP rank 1, DP rank 1) ran out of memory"),
        ("nan", 1, "(PP rank 0, DP rank 1) found a NaN"),
    ],
)
def test_a_rank_that_raises_is_named_without_the_launchers_help(folder, status, kind, rank, said):
    fail(folder, kind, rank)
    found = status(folder)
    cause = found["cause"]
    assert (found["state"], found["exit"], found["step"]) == ("failed", 1, AT_STEP - 1)
    assert (cause["kind"], cause["ranks"], cause["nodes"]) == (kind, [rank], [node_name()])
    assert f"failed Cause Rank {rank} on {node_name()} {said}" in found["text"]
    assert "\x1b" not in found["text"]
    assert "Traceback" in (folder / cause["evidence"]).read_text()


def test_a_hang_is_laid_to_the_frozen_rank_and_forgotten_once_the_run_goes_on(folder, status, monkeypatch):
    monkeypatch.setenv(LAUNCH_VARIABLE, "first")
    said = fail(folder, "hang", 3, save_every=2, step_timeout_s=8)
    assert "Rank 3" not in said  # the launcher blames a victim
    found = status(folder)
    assert (found["cause"]["kind"], found["cause"]["ranks"]) == ("hang", [3])
    timed_out = [path.name for path in folder.glob("status/0001/failures/*-timed_out.json")]
    assert any("rank1" in name for name in timed_out)  # its pipeline's first stage, which waits in a send or a receive
    words = last_words(folder, True, 0, True, said)
    assert f"Rank 3 on {node_name()} (PP rank 1, DP rank 1) held up the others" in words
    assert status(folder)["cause"] == found["cause"]

    def look_on(trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 4:
            wait_for(lambda: read_status(folder).step == 4, "rank 0 to write")
            assert (read_status(folder).state, read_status(folder).cause) == ("running", None)

    monkeypatch.setenv(LAUNCH_VARIABLE, "second")
    started = time.time()
    losses = train(llama3_70b_perf, adding(on_train_batch_end=look_on), dir=folder.parent, save_every=2).losses
    found = status(folder)
    assert (found["state"], found["exit"], found["cause"], found["restarts"]) == ("finished", 0, None, 1)
    assert (found["step"], found["max_steps"], found["loss"], found["checkpoints"][-1]) == (6, 6, losses[-1], 6)
    assert 0 < found["training_share"] * found["running_s"] < found["running_s"] - 8  # the hang is no training
    assert 0 < found["step_s"] < time.time() - started
    assert not any((folder / "flight_recorder").iterdir())
    assert any((folder / "status/0001/flight_recorder").iterdir())

    before = {path: path.read_bytes() for path in (folder / "status").rglob("*.json")}
    monkeypatch.setenv(LAUNCH_VARIABLE, "finds it finished")
    train(llama3_70b_perf, dir=folder.parent, save_every=2)
    assert last_words(folder, True, time.time(), False, "") is None
    assert {path: path.read_bytes() for path in (folder / "status").rglob("*.json")} == before


def test_training_goes_on_where_its_status_cannot_be_written(folder, output):
    folder.mkdir()
    (folder / "status").touch()
    assert len(train(llama3_70b_perf, dir=folder.parent, max_steps=2, num_gpus_per_node=2).losses) == 2
    assert output().count("[status-not-written]") == 1


def test_the_log_of_a_local_job_ends_with_the_rank_that_was_killed(folder, nemorun_home, status):
    recipe = llama3_70b_perf(rehearse=True, dir=folder.parent, max_steps=6)
    recipe.trainer.callbacks.append(run.Config(Fault, "kill", 2))
    executor = run.LocalExecutor(env_vars={"PYTHONPATH": str(ROOT)})
    with run.Experiment("test", executor=executor, skip_status_at_exit=True) as experiment:
        experiment.add(recipe, name="test", plugins=[PerfEnvPlugin()])
        experiment.run(sequential=True)

    found = status(folder)
    assert (found["cause"]["kind"], found["cause"]["ranks"]) == ("kill", [2])
    log = (folder / "status/0001/log").read_text()
    _, summary = log.split(f"nemo-overlap: status of {folder}: failed\n")
    assert f"Rank 2 on {node_name()} (PP rank 1, DP rank 0) was ended by a signal (Killed)" in summary
    assert all(line.startswith("  ") for line in summary.splitlines())

    [timed] = folder.glob("20*")  # NeMo gives a job that does not resume a subfolder, which `report` finds
    assert status(timed)["cause"] == found["cause"]
    reported = command("nemo-overlap", "report", folder).stdout
    assert ("nemo-overlap status" in " ".join(reported.split()), "profile_steps" in reported) == (True, False)
