import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_overlap.cli.main import main
from nemo_overlap.node.history import Entry, append
from nemo_overlap.report.intervals import length, union, without
from tests.status.folders import attempt_in
from tests.support.commands import ROOT
from tests.support.plans import plan_of
from tests.support.records import write_plan

pytestmark = pytest.mark.quick

PUBLIC_TRACES = ROOT.parent / "shared/data/traces"
intervals = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)).map(lambda pair: (pair[0], sum(pair))))


def in_ms(figures, *names):
    return [round(figures[f"{name}_s"] * 1e3, 6) for name in names]


@given(intervals, intervals)
def test_intervals_behave_as_sets(kept, removed):
    def moments(spans):
        return {moment for start, end in spans for moment in range(start, end)}

    left = without(union(kept), union(removed))
    assert moments(left) == moments(kept) - moments(removed)
    assert length(left) == len(moments(left))


@pytest.mark.skipif(not PUBLIC_TRACES.is_dir(), reason="HolisticTraceAnalysis's sample traces are not here")
@pytest.mark.parametrize(
    ("name", "rank", "percent"),
    [("two_ranks_0", 0, 14.95), ("two_ranks_1", 1, 19.93), ("named_collectives", 0, 15.61), ("large", 3, 46.24)],
)
def test_agrees_with_holistic_trace_analysis(report, name, rank, percent):
    """For `named_collectives` it gives 15.61 with HTA_DISABLE_NS_ROUNDING=1, and 15.14 by default."""
    [found] = report(PUBLIC_TRACES / f"{name}.json.gz")["ranks"]
    assert found["rank"] == rank
    assert found["hidden_percent"] == pytest.approx(percent, abs=0.01)


def test_fractions_of_a_microsecond_count(traces, report):
    """Of 8 + 2 microseconds, 4.2 + 0.6 are hidden. Rounded inwards to whole ones, 3 of 8 would be."""
    us = 1e-3
    events = [
        traces.event("gemm", 0, 10.4 * us),
        traces.nccl(6.2 * us, 14.2 * us),
        traces.event("gemm", 15.5 * us, 20.5 * us),
        traces.nccl(19.9 * us, 21.9 * us, "TENSOR_MODEL_PARALLEL_GROUP"),
    ]
    [found] = report(traces.write("a.json.gz", events, rank=3))["ranks"]
    assert (found["rank"], found["hidden_percent"]) == (3, 48.0)
    assert {kind: each["hidden_percent"] for kind, each in found["by_kind"].items()} == {"dp": 52.5, "tp": 30.0}


def test_time_is_counted_once_and_copies_hide_nothing(traces, report):
    events = [
        traces.event("gemm", 0, 10),
        traces.event("norm", 2, 12, tid=8),
        traces.nccl(8, 16),
        traces.nccl(14, 20, "PIPELINE_MODEL_PARALLEL_GROUP"),
        traces.event("Memcpy HtoD", 12, 20, cat="gpu_memcpy"),
        traces.event("aten::mm", 0, 30, cat="cpu_op"),
        traces.event("nccl:all_gather", 0, 30, cat="gpu_user_annotation"),
        traces.event("ProfilerStep#1", 0, 30, cat="user_annotation"),
        traces.event("ProfilerStep#1", 0, 30, cat="gpu_user_annotation"),
        traces.event("gemm", 25, 30),
    ]
    [rank] = report(traces.write("a.json", events))["ranks"]
    assert in_ms(rank, "span", "compute", "communication", "hidden", "exposed", "idle") == [30, 17, 12, 4, 8, 5]
    assert (rank["hidden_percent"], rank["steps"], rank["device"]) == (33.33, 1, "gpu")
    assert {kind: in_ms(each, "hidden", "exposed") for kind, each in rank["by_kind"].items()} == {
        "dp": [4, 4],
        "pp": [0, 6],
    }


@pytest.mark.parametrize(
    ("group", "name", "kind"),
    [
        ("TENSOR_MODEL_PARALLEL_GROUP", "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL", "tp"),
        ("CONTEXT_PARALLEL_GROUP", "ncclDevKernel_SendRecv", "cp"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "ncclDevKernel_SendRecv", "ep"),
        ("EXPERT_DATA_PARALLEL_GROUP", "ncclDevKernel_AllGather_RING_LL", "dp"),
        ("default_pg", "ncclDevKernel_SendRecv", "pp"),
        ("MODEL_PARALLEL_GROUP", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "all-reduce"),
    ],
)
def test_megatrons_groups_give_the_kind(traces, report, group, name, kind):
    path = traces.write("a.json", [traces.nccl(0, 1, group, name)], groups=["PIPELINE_MODEL_PARALLEL_GROUP"])
    assert list(report(path)["ranks"][0]["by_kind"]) == [kind]


def test_userbuffers_and_their_copies_are_tensor_parallel_communication(traces, report):
    copy = traces.event("Memcpy PtoP (Device -> Device)", 10, 14, cat="gpu_memcpy")
    kernels = [
        traces.event("kuserbuffers_pushrecv", 8, 10),
        traces.event("void userbuffers_fp16_sum_inplace_gpu_mc_rs<4>", 0, 2),
    ]
    [rank] = report(traces.write("a.json", [traces.event("gemm", 0, 12), copy, *kernels]))["ranks"]
    assert in_ms(rank["by_kind"]["tp"], "communication", "hidden") == [8, 6]
    assert report(traces.write("b.json", [traces.event("gemm", 0, 12), copy]))["ranks"][0]["by_kind"] == {}


def test_on_the_cpu_neither_waiting_nor_gloos_own_copies_are_compute(traces, report):
    events = [
        traces.event("autograd::engine::evaluate_function", 0, 20, "cpu_op", tid=1),
        traces.event("c10d::reduce_scatter_tensor_coalesced_", 0, 1, "cpu_op", tid=1),
        traces.event("aten::mm", 1, 5, "cpu_op", tid=1),
        traces.event("gloo:all_reduce", 1, 11, "user_annotation", tid=2),
        traces.event("aten::copy_", 9, 11, "cpu_op", tid=2),
        traces.event("c10d::allreduce_", 12, 13, "cpu_op", tid=1),
        traces.event("gloo:all_reduce", 13, 14, "user_annotation", tid=3),
    ]
    [rank] = report(traces.write("a.json", events, groups=["DATA_PARALLEL_GROUP"]))["ranks"]
    assert (rank["device"], {kind: each["hidden_percent"] for kind, each in rank["by_kind"].items()}) == (
        "cpu",
        {"dp": 40, "all-reduce": 0},
    )


def test_one_gpus_compute_does_not_hide_anothers_communication(traces, report):
    found = report(traces.write("a.json", [*traces.half_hidden(), traces.event("gemm", 0, 15, pid=1)]))
    assert found["ranks"][0]["hidden_percent"] == 50
    assert "several-gpus" in found["said"]


def test_the_slowest_rank_is_the_one_that_the_others_wait_for(traces, report):
    for rank, busy in enumerate((10, 18, 10)):
        traces.write(f"{9 - rank}.json.gz", [traces.event("gemm", 0, busy), traces.nccl(busy, 20)], rank)
    found = report(traces.folder)
    assert ([each["rank"] for each in found["ranks"]], found["slowest_rank"]) == ([0, 1, 2], 1)
    assert "Rank 1 computes 80% longer than the others" in found["said"]["slow-rank"]


def write_run(folder, plan, slowdown):
    step_s = plan.estimate["step_s"] * slowdown
    outcome = dict(gpu="h100", gpus=64, measured_steps=7, step_s=step_s, slowest_rank=5, slowest_rank_step_s=step_s)
    folder.mkdir()
    (folder / "overlap_run.json").write_text(json.dumps({"format": 1, "plan": plan.to_dict()}))
    (folder / "overlap_outcome.json").write_text(json.dumps({"format": 1, **outcome}))


def test_a_run_is_set_against_its_plan_with_what_to_try(traces, report, capsys):
    plan = plan_of(overlap_grad_reduce=False)
    write_run(traces.folder / "run", plan, slowdown=1.5)
    steps = [traces.event(f"ProfilerStep#{step}", 0, 1, "user_annotation") for step in (5, 6)]
    traces.write("run/traces/rank0.json.gz", [*traces.half_hidden(), *steps])
    (traces.folder / "run/checkpoints").mkdir()
    (traces.folder / "run/checkpoints/metadata.json").write_text("{}")

    found = report(traces.folder)
    rows = {row["name"]: (row["estimated"], row["measured"]) for row in found["runs"][0]["against_plan"]}
    assert rows["step, s"] == (plan.estimate["step_s"], 1.5 * plan.estimate["step_s"])
    assert rows["dp exposed, s a step"] == (plan.estimate["exposed_communication_s"]["dp"], 0.0025)
    assert set(found["said"]) == {"slower-than-planned", "exposed-communication"}
    assert "Try overlap_grad_reduce=True" in found["said"]["exposed-communication"]

    assert main(["report", str(traces.folder)]) == 0
    printed = capsys.readouterr().out
    assert "llama3_70b_perf on 64 x h100 TP4 CP2 PP4 DP2 VP5" in printed
    assert ["0", "dp", "5.0", "2.5", "2.5", "50.00"] in [line.split() for line in printed.splitlines()]


def test_a_run_without_traces_says_how_to_get_them(tmp_path, report):
    write_run(tmp_path / "run", plan_of(), slowdown=1)
    write_run(tmp_path / "run/run_0", plan_of(), slowdown=9)  # where NeMo moves an earlier start's files
    found = report(tmp_path / "run")
    assert (found["status"], found["ranks"], list(found["said"])) == (0, [], ["no-traces"])


def test_deepep_and_multimem_kernels_communicate(traces, report):
    events = [
        traces.event("gemm", 0, 0.1),
        traces.event("void deep_ep::internode::dispatch<false, 8>()", 0.05, 0.15),
        traces.event("void multimem_all_reduce_kernel<c10::BFloat16, 16>()", 0.15, 0.2),
    ]
    [rank] = report(traces.write("a.json", events))["ranks"]
    assert (in_ms(rank, "communication", "hidden"), list(rank["by_kind"])) == ([0.15, 0.05], ["ep", "all-reduce"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void dpsk::ep::internode::combine<__nv_bfloat16, 8>(int4*)", "ep"),
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", "ep"),
        ("void hybrid_ep::dispatch_kernel<unsigned short, 10>()", "ep"),
        ("_multimem_reduce_scatter_kernel", "reduce-scatter"),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<float, 16, 8>(float**)", "all-reduce"),
        ("ncclSymkDevKernel_AllGather_STMC(ncclSymkDevWorkArgs4K)", "all-gather"),
        ("c10d::nvshmem_extension::allToAllV(void*, void*)", "all-to-all"),
        ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", None),
        ("void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)", None),
        ("void scale<deep_ep::Config>(nvshmem_team_t)", None),
    ],
)
def test_other_libraries_kernels(traces, report, name, kind):
    [rank] = report(traces.write("a.json", [traces.event(name, 0, 1)]))["ranks"]
    assert (list(rank["by_kind"]), rank["compute_s"]) == (([kind], 0) if kind else ([], 0.001))


def test_ranks_have_their_stage_and_node_from_the_trace_or_else_the_run(traces, report):
    write_plan(traces.folder, plan_of())
    attempt_in(traces.folder)
    traces.write("traces/a.json", traces.half_hidden(), rank=2, pipeline=[0, 1, 2], node="n9")
    traces.write("traces/b.json", traces.half_hidden(), rank=5)

    def places():
        return [(each["stage"], each["node"]) for each in report(traces.folder)["ranks"]]

    assert places() == [(2, "n9"), (1, "n2")]
    attempt_in(traces.folder, nodes=["n3"] * 8)  # either start may have recorded it
    assert places() == [(2, "n9"), (1, None)]


def test_of_many_ranks_the_terminal_has_the_stages_and_the_few_that_matter(traces, capsys):
    for rank in range(40):
        busy = 18 if rank == 33 else 10
        events = [traces.event("gemm", 0, busy), traces.nccl(busy, 20)]
        traces.write(f"{rank}.json", events, rank, pipeline=[rank % 20, rank % 20 + 20], node=f"n{rank // 8}")

    def ranks_listed(*flags):
        main(["report", str(traces.folder), *flags])
        out = capsys.readouterr().out
        assert "Rank 33 (stage 1, n4) is the slowest" in out.splitlines()[0]
        return [int(line.split()[0]) for line in out.splitlines() if " gpu " in line]

    few = ranks_listed()
    assert (len(few), 33 in few, ranks_listed("--all")) == (16, True, list(range(40)))


def test_a_save_between_steps_is_no_part_of_them(traces, report):
    events = [traces.nccl(12, 40, "default_pg")]
    for step, start in enumerate((0, 60, 70)):
        events += [
            traces.event(f"ProfilerStep#{step}", start, start + 10, "user_annotation"),
            traces.event("gemm", start, start + 10),
        ]
    found = report(traces.write("a.json", [*events, traces.nccl(0, 5)]))
    assert (in_ms(found["ranks"][0], "span", "idle", "exposed"), found["said"]) == ([30, 0, 0], {})


def test_a_damaged_history_costs_only_its_own_start(tmp_path, report):
    write_plan(tmp_path, plan_of())
    attempt_in(tmp_path).history.write_bytes(bytes(100))
    append(attempt_in(tmp_path).history, [Entry(7, loss=2.5)])
    assert "0001/history.jsonl" in report(tmp_path, "--html", tmp_path / "page.html")["said"]["bad-status-file"]
    assert "<figcaption>Loss" in (tmp_path / "page.html").read_text()
