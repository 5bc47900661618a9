"""Nsight Systems' exports. The small ones have the tables and columns of the public one."""

import contextlib
import gzip
import shlex
import sqlite3

import pytest

from nemo_overlap.cli.main import main
from tests.support.commands import ROOT
from tests.support.plans import plan_of
from tests.support.records import write_plan

pytestmark = pytest.mark.quick

PUBLIC = ROOT.parent / "shared/data/nsys/two_gpus.sqlite.gz"
NAMES = {1: "gemm", 2: "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<(unsigned long)4096>)", 3: "kuserbuffers_push"}
GEMM, SEND, USERBUFFER = NAMES
FIRST, SECOND, LAUNCHER = (number << 24 for number in (148, 149, 129))
MS = 1_000_000
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
COLUMNS = {
    "StringIds": "id, value",
    KERNELS: "globalPid, deviceId, start, end, demangledName",
    "CUPTI_ACTIVITY_KIND_MEMCPY": "globalPid, deviceId, start, end, copyKind",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": "globalPid, deviceId",
    "NVTX_EVENTS": "globalTid, start, end, text, textId",
    "TARGET_INFO_SYSTEM_ENV": "name, value",
    "META_DATA_CAPTURE": "name, value",
    "ProcessStreams": "globalPid",
}
HALF_HIDDEN = [(FIRST, 0, 0, 10 * MS, GEMM), (FIRST, 0, 5 * MS, 15 * MS, SEND)]


def export(path, kernels=HALF_HIDDEN, **tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for name, rows in ({"StringIds": list(NAMES.items()), KERNELS: kernels} | tables).items():
            if rows:
                database.execute(f"CREATE TABLE {name} ({COLUMNS[name]})")
                database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return path


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public export is not here")
def test_the_public_export(report):
    ranks = report(PUBLIC)["ranks"]
    assert [(each["gpu"], round(each["communication_s"] * 1e3, 3)) for each in ranks] == [(0, 9.989), (1, 23.753)]
    assert {(each["hidden_percent"], each["rank"], each["node"]) for each in ranks} == {(0, None, "modal")}


def test_each_gpu_is_on_its_own(tmp_path, report, capsys):
    path = export(
        tmp_path / "a.sqlite", [*HALF_HIDDEN, (SECOND, 1, 0, 8 * MS, SEND), (SECOND, 1, 8 * MS, 9 * MS, GEMM)]
    )
    assert [(each["gpu"], each["hidden_percent"]) for each in report(tmp_path)["ranks"]] == [(0, 50), (1, 0)]
    assert main(["report", str(path), "--html", str(tmp_path / "page.html")]) == 0
    assert "GPU 1  send/recv" in capsys.readouterr().out
    assert (tmp_path / "page.html").read_text().count("<canvas") == 2


@pytest.mark.parametrize(("started", "name", "rank"), [(FIRST, "a", 12), (LAUNCHER, "a", None), (LAUNCHER, "rank3", 3)])
def test_slurms_task_is_the_rank_only_without_a_launcher(tmp_path, report, started, name, rank):
    variables = [("PROCESS_0:ENVIRONMENT_VARIABLE", 'SLURM_PROCID="12"')]
    path = export(tmp_path / f"{name}.sqlite", ProcessStreams=[(started,)], META_DATA_CAPTURE=variables)
    assert report(path)["ranks"][0]["rank"] == rank


def test_steps_peer_copies_and_the_runs_layout(tmp_path, report):
    write_plan(tmp_path, plan_of(tp=4, pp=4, cp=1))
    export(
        tmp_path / "traces/a.sqlite",
        [*HALF_HIDDEN, (FIRST, 0, 0, 1 * MS, USERBUFFER)],
        CUPTI_ACTIVITY_KIND_MEMCPY=[(FIRST, 0, 1 * MS, 3 * MS, 10), (FIRST, 0, 3 * MS, 9 * MS, 8)],
        NVTX_EVENTS=[(FIRST + 5, 0, MS, "ProfilerStep#5", None), (SECOND, 0, MS, "ProfilerStep#5", None)],
        TARGET_INFO_SYSTEM_ENV=[("Hostname", "n7")],
    )
    [rank] = report(tmp_path)["ranks"]
    assert (rank["steps"], rank["node"]) == (1, "n7")
    assert {kind: each["communication_s"] for kind, each in rank["by_kind"].items()} == {"pp": 0.01, "tp": 0.003}


def test_graphs_without_their_kernels_are_warned_of(tmp_path, report):
    said = report(export(tmp_path / "a.sqlite", CUPTI_ACTIVITY_KIND_GRAPH_TRACE=[(FIRST, 0)]))["said"]
    assert "--cuda-graph-trace=node" in said["graphs-not-traced"]


def test_a_report_gets_the_command_that_exports_it(tmp_path, report, capsys):
    (recorded := tmp_path / "my profile.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    assert main(["report", str(tmp_path)]) == 2
    words = shlex.split(capsys.readouterr().err.rpartition(": ")[2])
    assert words == ["nsys", "export", "--type", "sqlite", "--output", f"{tmp_path}/my profile.sqlite", str(recorded)]
    export(tmp_path / "my profile.sqlite")
    assert report(tmp_path)["status"] == 0


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda path: path.write_bytes(export(path).read_bytes()[:5000]), "trace-damaged"),
        (lambda path: path.write_bytes(gzip.compress(export(path).read_bytes())[:-20]), "trace-truncated"),
        (lambda path: export(path, StringIds=[]), "not-a-trace"),
        (lambda path: export(path, kernels=[]), "not-a-trace"),
    ],
)
def test_a_bad_export_is_named_and_hides_no_other(tmp_path, report, spoil, code):
    spoil(tmp_path / "bad.sqlite")
    export(tmp_path / "good.sqlite")
    found = report(tmp_path)
    assert (found["status"], len(found["ranks"]), "bad.sqlite" in found["said"][code]) == (1, 1, True)
