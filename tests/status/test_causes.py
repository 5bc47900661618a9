"""Who is blamed, given what the ranks and the launchers left. Eight ranks on the nodes n1 and n2."""

import pytest

from nemo_overlap.node.failure_kinds import kind_of
from nemo_overlap.status.launcher_log import START_MARK
from tests.status.folders import all_but, attempt_in, slurm_ends

pytestmark = pytest.mark.quick

THE_REST = "srun: Terminating StepId=7.1\nsrun: error: n1: tasks 0-3: Killed\nsrun: error: n2: tasks 4,6-7: Killed\n"
WATCHDOG = "[rank0]:[E ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(\n"


def torchrun_blames(rank, node, status):
    return f"""\
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  time      : 2026-01-02_03:04:05
  host      : {node}
  rank      : {rank} (local_rank: {rank % 4})
  exitcode  : {status} (pid: 99)
"""


def srun(node, task, how):
    return f"srun: error: {node}: task {task}: {how}\n{THE_REST}"


def aborts(rank, error):
    return (
        f"[rank{rank}]:[E102 03:04:05.6 ProcessGroupNCCL.cpp:2057] [PG ID 2 PG GUID 3(DATA_PARALLEL_GROUP) Rank 0] "
        f"Process group watchdog thread terminated with exception: {error}\n"
    )


ECC = "CUDA error: uncorrectable ECC error encountered"
NETWORK = "NCCL error: remote process exited or there was a network error, NCCL version 2.27.7"
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL("

CASES = {
    "a GPU's error, after which a victim exits first": (
        dict(log=aborts(0, NETWORK) + aborts(6, ECC) + srun("n1", 0, "Aborted")),
        *("exception", [6], ["n2"]),
    ),
    "only victims of the network": (dict(log=aborts(0, NETWORK) + srun("n1", 0, "Aborted")), "unknown", [], []),
    "the watchdog's last word on a timeout": (dict(log=aborts(0, TIMEOUT) + srun("n1", 0, "Aborted")), "hang", [], []),
    "killed, and then requeued for a retry": (
        dict(log=srun("n2", 5, "Killed") + slurm_ends(" DUE TO JOB REQUEUE")),
        *("kill", [5], ["n2"]),
    ),
    "killed, and NCCL's victims say nothing": (dict(log=srun("n2", 5, "Killed")), "kill", [5], ["n2"]),
    "a crash": (dict(log=srun("n2", 5, "Segmentation fault (core dumped)")), "kill", [5], ["n2"]),
    "the host's memory": (dict(log=srun("n2", 5, "Out Of Memory")), "out_of_memory", [5], ["n2"]),
    "an exit without an exception": (
        dict(log=srun("n2", 5, "Exited with exit code 3"), notes=all_but(5, kind="interrupted")),
        *("exception", [5], ["n2"]),
    ),
    "a victim whose error is not recognised": (
        dict(log=srun("n2", 5, "Killed"), notes=[(0, "exception")]),
        *("kill", [5], ["n2"]),
    ),
    "a victim exits before the rank that raised": (
        dict(log=srun("n1", 0, "Exited with exit code 1"), notes=[(0, "lost_peer"), (6, "exception")]),
        *("exception", [6], ["n2"]),
    ),
    "the first of many": (dict(notes=[(7, "nan"), (0, "nan"), (1, "lost_peer")]), "nan", [7], ["n2"]),
    "torchrun blames a victim on one node": (
        dict(log=torchrun_blames(0, "a", 1) + torchrun_blames(6, "b", -9), notes=[(0, "lost_peer")], tasks=False),
        *("kill", [6], ["n2"]),
    ),
    "srun's task is a launcher, not rank 1": (dict(log=srun("n2", 1, "Killed"), tasks=False), "kill", [], ["n2"]),
    "no log, and one rank is silent": (dict(notes=all_but(2, kind="lost_peer")), "kill", [2], ["n1"]),
    "no log, and most are silent": (dict(notes=[(0, "lost_peer")]), "unknown", [], []),
    "a timeout without dumps": (dict(notes=all_but(6, kind="timed_out")), "hang", [6], ["n2"]),
    "NCCL's watchdog aborts a victim": (dict(log=WATCHDOG + srun("n1", 0, "Aborted")), "hang", [], []),
    "a lost node": (
        dict(
            log="srun: error: Node failure on n2\n" + slurm_ends(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG") + THE_REST
        ),
        *("node_failure", [4, 5, 6, 7], ["n2"]),
    ),
    "all is silent": (dict(silent_s=600), "unknown", [], []),
    "a NaN that nobody raised": (dict(ending="finished", nan_since=90), "nan", [], []),
}


@pytest.mark.parametrize(("left", "kind", "ranks", "nodes"), CASES.values(), ids=CASES)
def test_the_cause(tmp_path, status, left, kind, ranks, nodes):
    attempt_in(tmp_path, **left)
    found = status(tmp_path)
    assert (found["state"], found["exit"]) == ("failed", 1)
    assert [found["cause"][key] for key in ("kind", "ranks", "nodes")] == [kind, ranks, nodes]
    assert found["text"].startswith(f"{tmp_path}: failed Cause {found['cause']['summary']} What to do ")


@pytest.mark.parametrize(
    ("left", "why"),
    [
        (dict(log=slurm_ends() + THE_REST, notes=[(1, "lost_peer")]), "was cancelled"),
        (dict(log=slurm_ends(" DUE TO TIME LIMIT") + THE_REST), "at its time limit"),
        (dict(log=slurm_ends(" DUE TO PREEMPTION") + THE_REST), "was preempted"),
        (dict(log=slurm_ends(" DUE TO JOB REQUEUE"), ending="stopped"), "It saved"),
        (dict(log=slurm_ends(" DUE TO JOB REQUEUE") + THE_REST), "was requeued"),
        (dict(notes=[(0, "interrupted"), (1, "lost_peer")]), "by a signal"),
    ],
)
def test_a_job_that_was_told_to_end_has_not_failed(tmp_path, status, left, why):
    attempt_in(tmp_path, **left)
    found = status(tmp_path)
    assert (found["state"], found["exit"], found["cause"]) == ("stopped", 0, None)
    assert why in found["detail"]


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        (aborts(5, ECC) + srun("n2", 5, "Aborted"), ECC, "host memory"),
        (srun("n2", 5, "Segmentation fault"), "last lines", "host memory"),
        (WATCHDOG + srun("n1", 0, "Aborted"), "Check the network", "that rank"),
    ],
)
def test_the_advice_suits_the_evidence(tmp_path, status, log, said, not_said):
    attempt_in(tmp_path, log=log)
    text = status(tmp_path)["text"]
    assert said in text and not_said not in text


def test_a_requeued_job_is_not_judged_by_its_other_launches(tmp_path, status):
    launches = [srun("n1", 1, "Killed"), "", srun("n1", 2, "Killed")]
    attempt_in(tmp_path, log="".join(f"{START_MARK}7.{n}\n{text}" for n, text in enumerate(launches)), launch="7.1")
    assert status(tmp_path)["state"] == "running"


def raised_while_handling(first, second):
    second.__context__ = first
    return second


class CheckpointException(BaseException):
    failures = {3: "disk full"}  # noqa: RUF012


GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"


@pytest.mark.parametrize(
    ("exception", "kind"),
    [
        (RuntimeError(GLOO), "lost_peer"),
        (RuntimeError("NCCL error: remote process exited or there was a network error"), "lost_peer"),
        (CheckpointException(), "lost_peer"),
        (RuntimeError("NCCL error: invalid usage"), "exception"),
        (RuntimeError("DataLoader timed out after 5 seconds"), "exception"),
        (raised_while_handling(ValueError("bad batch"), RuntimeError(GLOO)), "exception"),
        (raised_while_handling(RuntimeError(GLOO), AttributeError("clean-up")), "lost_peer"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."), "out_of_memory"),
        (RuntimeError("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'"), "out_of_memory"),
        (RuntimeError("DataLoader worker (pid 5) is killed by signal: Terminated."), "interrupted"),
        (RuntimeError("DataLoader worker (pid 5) is killed by signal: Killed."), "exception"),
        (SystemExit(), "interrupted"),
        (SystemExit(2), "exception"),
    ],
)
def test_a_victims_error_is_told_from_a_ranks_own(exception, kind):
    assert kind_of(exception, rank=0) == kind
