"""Hangs of NVIDIA's real jobs, of real gloo ranks, and of small made-up NCCL jobs."""

import pickle
from collections import Counter
from pathlib import Path

import pytest

from nemo_overlap.status.flight_recorder import find_hang, holds_dumps
from tests.support.commands import ROOT, command

PUBLIC = ROOT.parent / "shared/data/flight_recorder"
public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="NVIDIA's dumps are not on this machine")
quick = pytest.mark.quick

# TP 2 x PP 2. A group's name is its place in this table.
GROUPS = [("default_pg", [0, 1, 2, 3]), ("TP", [0, 1]), ("TP", [2, 3]), ("PP", [0, 2]), ("PP", [1, 3])]


def dump(rank, calls, *, keep=None, only_open=False, began_s=0, groups=GROUPS):
    """An NCCL dump. `calls` are as in "TP all_gather; PP send 0->1?", where a question mark leaves a call open."""
    own = {label: str(name) for name, (label, ranks) in enumerate(groups) if rank in ranks}
    collectives, transfers, last, entries = Counter(), Counter(), {}, []
    for index, call in enumerate(filter(None, calls.split("; "))):
        label, op = call.rstrip("?").split(" ", 1)
        p2p = op.startswith(("send", "recv", "coalesced"))
        (transfers if p2p else collectives)[label] += 1
        last[label] = (transfers if p2p else collectives)[label]
        entry = dict(record_id=index, process_group=(own[label], label), profiling_name=f"nccl:{op}", is_p2p=p2p)
        entry |= dict(collective_seq_id=collectives[label], p2p_seq_id=transfers[label], timeout_ms=600_000)
        entry |= dict(state="scheduled" if "?" in call else "completed", time_created_ns=(1 + began_s) * 10**9 + index)
        if "?" in call or not only_open:
            entries.append(entry)
    return dict(
        pg_config={name: dict(name=name, desc=label, ranks=str(groups[int(name)][1])) for label, name in own.items()},
        pg_status={str(n): dict(last_enqueued_collective=last.get(label, -1)) for n, label in enumerate(own)},
        entries=entries[-keep:] if keep else entries,
    )


def write(folder, *ranks, **how):
    for rank, calls in enumerate(ranks):
        if calls is not None:
            (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump(rank, calls, **how), 2))
    return folder


def without(job, gone, folder):
    for path in (PUBLIC / job).iterdir():
        if int(path.name.removeprefix("_dump_")) not in gone:
            (folder / path.name).symlink_to(path)
    return folder


@quick
@public
@pytest.mark.parametrize(("job", "culprits"), [("gpu_error_1st", (12,)), ("lock_gil_2nd", (10, 15))])
def test_it_names_the_ranks_that_nvidias_analyser_names(job, culprits):
    hang = find_hang(PUBLIC / job)
    assert (hang.ranks, hang.group, hang.collective) == (culprits, "EXPERT_MODEL_PARALLEL_GROUP", "all_to_all")
    assert ("Check the GPU of rank 14 too" in hang.summary) == (job == "gpu_error_1st")  # it had a fault as well


@quick
@public
@pytest.mark.parametrize(
    ("job", "gone", "culprits"),
    [
        ("gpu_error_1st", {12}, (12,)),
        ("gpu_error_1st", {3}, (12,)),
        ("gpu_error_1st", {13}, (12, 13)),  # rank 9 waits for 13 itself, and nothing shows why
        ("lock_gil_2nd", {10}, (10, 15)),
        ("lock_gil_2nd", {10, 15}, (10, 15)),
        ("lock_gil_2nd", {0, 5}, (10, 15)),
    ],
)
def test_nvidias_jobs_with_dumps_lost(tmp_path, job, gone, culprits):
    hang = find_hang(without(job, gone, tmp_path))
    assert hang.ranks == culprits
    assert "There is no dump of rank" in hang.summary


WAITS_FOR_3 = ("PP recv 0<-1?; TP all_gather?", "PP recv 0<-1?; TP all_gather?", "TP all_gather?")
HANGS = {
    "through two groups": ((*WAITS_FOR_3, ""), (3,), "TP", "all_gather"),
    "no dump": ((*WAITS_FOR_3, None), (3,), "TP", "all_gather"),
    "a victim has no dump": ((None, *WAITS_FOR_3[1:], ""), (3,), "TP", "all_gather"),
    "a late rank is itself held up": (
        ("default_pg all_reduce?", "default_pg all_reduce?", "TP all_gather?", ""),
        (3,),
        "default_pg",
        "all_reduce",
    ),
    "only a receive leads on": (("TP all_gather?", "PP recv 0<-1?", "", ""), (3,), "PP", "recv"),
    "a send is queued behind the hang": (
        ("PP recv 0<-1?", "TP all_gather?", "TP all_gather?; PP send 1->0?", ""),
        (3,),
        "TP",
        "all_gather",
    ),
    "a batch of transfers has ended": (
        ("TP all_gather?", "PP recv 0<-1?; PP send 0->1?; PP coalesced", "", ""),
        (1,),
        "TP",
        "all_gather",
    ),
    "a batch of transfers is open": (("TP all_gather?", "PP recv 0<-1?; PP coalesced?", "", ""), (3,), "PP", "recv"),
    "two causes": (("TP all_gather?", "", "", "TP all_gather?"), (1, 2), "TP", "all_gather"),
    "a GPU stops and its CPU runs ahead": (
        ("TP all_gather?; TP all_reduce?; TP all_gather?", "TP all_gather; TP all_reduce?", "", ""),
        (0,),
        "TP",
        "all_gather",
    ),
    "a link fails": (
        ("default_pg all_reduce?",) * 2 + ("TP all_gather?; default_pg all_reduce?",) * 2,
        (2, 3),
        "TP",
        "all_gather",
    ),
    "all are in one call": (("default_pg all_reduce?",) * 4, (), "default_pg", "all_reduce"),
    "another collective": (
        ("default_pg broadcast?",) + ("default_pg all_reduce?",) * 3,
        (0,),
        "default_pg",
        "all_reduce",
    ),
    "another order": (("TP all_gather?", "PP recv 0<-1?", "", "PP recv 1<-0?"), (1, 3), "PP", "recv"),
}


@quick
@pytest.mark.parametrize("how", [{}, {"keep": 7}, {"only_open": True}], ids=["whole", "wrapped", "only open calls"])
@pytest.mark.parametrize("name", HANGS)
def test_the_waits_are_followed_to_their_cause(tmp_path, name, how):
    if "only_open" in how and "batch of transfers has ended" in name:
        how = {"keep": 3}  # without the ended entry, a dump cannot show this
    ranks, *expected = HANGS[name]
    earlier = "default_pg all_reduce; PP all_reduce; " + "TP all_gather; " * 9
    hang = find_hang(write(tmp_path, *(None if calls is None else earlier + calls for calls in ranks), **how))
    assert [hang.ranks, hang.group, hang.collective] == expected


@quick
def test_a_count_of_transfers_is_not_taken_for_one_of_collectives(tmp_path):
    sends, receives = "PP send 0->1; " * 5, "PP recv 1<-0; " * 5
    assert find_hang(write(tmp_path, f"{sends}PP all_reduce?", "", receives, "", only_open=True)).ranks == (2,)


@quick
def test_a_job_in_which_nobody_waits(tmp_path):
    assert (holds_dumps(tmp_path), find_hang(tmp_path), find_hang(tmp_path / "absent")) == (False, None, None)
    (tmp_path / "slurm-12").write_text("a log")
    assert (holds_dumps(tmp_path), find_hang(tmp_path)) == (False, None)
    write(tmp_path, *["TP all_gather"] * 4)
    assert (holds_dumps(tmp_path), find_hang(tmp_path)) == (True, None)


@quick
def test_the_dump_of_an_earlier_hang_does_not_clear_a_frozen_rank(tmp_path):
    write(tmp_path, None, "TP all_gather; TP all_gather?")
    hang = find_hang(write(tmp_path, "TP all_gather?", None, "", "", began_s=3600))
    assert hang.ranks == (1,)
    assert "rank_1 is from an earlier job" in hang.summary


@quick
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (pickle.dumps(dump(0, "TP all_gather?"), 2)[:-40], "is cut off"),
        (b"Traceback (most recent call last):", "is not a dump"),
        (pickle.dumps([1, 2]), "is not a dump"),
        (pickle.dumps({"pg_config": {}, "entries": [{"profiling_name": 3}]}), "is not a dump"),
    ],
    ids=["empty", "cut off", "text", "a list", "other entries"],
)
def test_an_unusable_file_is_named_and_the_rest_is_read(tmp_path, content, said):
    write(tmp_path, *WAITS_FOR_3, "")
    for name in ("rank_0", "core.4711"):
        (tmp_path / name).write_bytes(content)
    hang = find_hang(tmp_path)
    assert hang.ranks == (3,)
    assert f"rank_0 {said}" in hang.summary
    assert [skipped.file for skipped in hang.skipped] == ["core.4711", "rank_0"]


@quick
def test_a_dump_is_never_executed(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "rank_0").write_bytes(pickle.dumps(dump(0, "") | {"version": Touches()}))
    hang = find_hang(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert hang.ranks == ()
    assert "rank_0 asks to run code" in hang.summary


@quick
def test_names_from_a_dump_do_not_steer_the_terminal(tmp_path):
    write(tmp_path, "\x1b[2J all_gather?", "", groups=[("\x1b[2J", [0, 1])])
    (tmp_path / "\x1b[2J").touch()
    hang = find_hang(tmp_path)
    assert hang.group == r"\x1b[2J"
    assert hang.summary.isprintable()


@quick
def test_a_job_that_is_read_by_several_processes(tmp_path):
    calls = ["default_pg all_reduce?"] * 200
    calls[150:170] = [None] * 20
    hang = find_hang(write(tmp_path, *calls, groups=[("default_pg", list(range(200)))]))
    assert hang.ranks == tuple(range(150, 170))
    assert "157 and 12 more never joined" in hang.summary


GLOO_JOB = """
import datetime, os, sys
import torch, torch.distributed as dist
from nemo_overlap.training.timeouts import Timeouts

def run(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=rank, world_size=4)
    pairs = [dist.new_group(ranks, group_desc="TP") for ranks in ([0, 1], [2, 3])]
    tensor = torch.ones(1)
    for _ in range(30):
        dist.all_reduce(tensor, group=pairs[rank // 2])
    for group in (dist.group.WORLD, pairs[rank // 2]):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
    try:
        if rank == 0:
            dist.all_reduce(tensor, group=pairs[0])
        elif rank == 1:
            dist.recv(tensor, 2)
        elif rank == 2:
            dist.all_reduce(tensor, group=pairs[1])
    except RuntimeError:
        pass
    Timeouts(2).on_exception(None, None, RuntimeError())
    with open(f"{sys.argv[1]}/bare/rank_{rank}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())

for rank in range(4):
    if not os.fork():
        run(rank)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


@pytest.fixture(scope="module")
def gloo_job(tmp_path_factory):
    """Rank 0 waits for 1, which waits for 2 in a receive, which waits for 3. The buffers have wrapped."""
    folder = tmp_path_factory.mktemp("gloo")
    for name in ("ours", "bare"):
        (folder / name).mkdir()
    env = dict(TORCH_FR_BUFFER_SIZE="20", TORCH_FR_DUMP_TEMP_FILE=f"{folder}/ours/rank_", GLOO_SOCKET_IFNAME="lo")
    done = command("python", "-c", GLOO_JOB, folder, env=env)
    assert done.returncode == 0, done.stderr
    return folder


def copy_of(source, ranks, folder):
    for rank in ranks:
        (folder / f"rank_{rank}").write_bytes((source / f"rank_{rank}").read_bytes())
    return folder


@pytest.mark.ranks
def test_gloo_ranks_wait_for_one_that_left_no_dump(gloo_job, tmp_path):
    hang = find_hang(copy_of(gloo_job / "ours", (0, 1, 2), tmp_path))
    assert (hang.ranks, hang.group, hang.collective) == ((3,), "TP", "all_reduce")


@pytest.mark.ranks
def test_gloo_ranks_whose_collectives_lack_nobody(gloo_job, tmp_path):
    hang = find_hang(copy_of(gloo_job / "ours", (0, 1), tmp_path))
    assert (hang.ranks, hang.collective) == ((2, 3), "")


@pytest.mark.ranks
def test_gloo_dumps_without_their_groups_members(gloo_job):
    """gloo records no receive, so rank 1 seems as idle as rank 3."""
    assert find_hang(gloo_job / "bare").ranks == find_hang(gloo_job / "ours").ranks == (1, 3)
