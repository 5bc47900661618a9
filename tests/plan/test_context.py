"""Topologies of context parallelism, the choice among them, and their price."""

from dataclasses import replace
from itertools import product

import pytest

from benchmarks.published import published_runs, recommended_layouts, usual_overlaps
from nemo_overlap.plan.estimate.memory import estimate_memory, fits
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules.context_parallel import ContextParallelPlan, decide_context
from nemo_overlap.plan.rules.decisions import Decisions
from tests.support.plans import codes, message, plan_of, ranked

pytestmark = pytest.mark.quick

NO_TE = dict(hardware={"transformer_engine": False})
SIZES = "hierarchical_context_parallel_sizes"


def long_plan(gpu="h100", **keys):
    """Llama 3.1 8B has 8 KV heads."""
    layout = dict(tp=1, pp=1, cp=8, fsdp=False, micro_batch_size=1)
    return plan_of("llama31_8b", gpu, **dict(seq_length=32768, num_nodes=4, **layout) | keys)


def topology(**keys):
    plan = long_plan(**keys)
    assert not codes(plan)
    found = plan.to_dict()["context_parallel"]
    return {name: found[name] for name in ("ulysses", "ring", "window", "kv", "dkv") if found[name]}


def test_ring_and_ulysses():
    assert topology(cp_algorithm="ring") == {"ring": [list(range(8))]}
    assert topology(cp_algorithm="ulysses") == {"ulysses": [list(range(8))]}
    assert topology(cp=1, seq_length=4096) == {}


def test_hybrid():
    assert topology(cp_algorithm="hybrid", ulysses=2) == {
        "ulysses": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "ring": [[0, 2, 4, 6], [1, 3, 5, 7]],
    }


def test_double_ring():
    assert topology(cp_algorithm="double_ring", cp_window=2) == {
        "ring": [list(range(8))],
        "window": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "kv": [[0, 2, 4, 6], [1, 3, 5, 7]],
        "dkv": [[0, 3, 4, 7], [1, 2, 5, 6]],
    }
    assert topology(cp_algorithm="double_ring", cp_window=4)["dkv"] == [[0, 5, 2, 7], [1, 6, 3, 4]]


@pytest.mark.parametrize("algorithm", ["auto", "hybrid", "double_ring"])
def test_double_ring_inside_a_hybrid(algorithm):
    found = topology(cp_algorithm=algorithm, ulysses=2, cp_window=2)
    assert found["window"] == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert found["kv"] == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert found["dkv"] == [[0, 6], [2, 4], [1, 7], [3, 5]]


@pytest.mark.parametrize(("ulysses", "window", "windows"), list(product((1, 3), (2, 3, 4), (2, 3, 6))))
def test_each_kind_of_group_holds_every_position_once(ulysses, window, windows):
    context = ContextParallelPlan(ulysses * window * windows, ulysses, window)
    for kind in (context.rings(), context.windows(), context.kv_paths(), context.dkv_paths()):
        assert sorted(position for group in kind for position in group) == list(range(context.size))


@pytest.mark.parametrize("gpu", GPUS)
def test_auto_keeps_all_to_all_on_nvlink_and_within_the_kv_heads(gpu):
    for tp, cp in product((1, 2, 4, 8), (2, 4, 16)):
        plan = long_plan(gpu, tp=tp, cp=cp, num_nodes=32, seq_length=8192)
        span = tp * plan.context.ulysses
        assert plan.context.ulysses == 1 or span <= min(8, GPUS[gpu].nvlink_reach(plan.job.gpus_per_node))
        assert not plan.context.own_attention


def test_auto_leaves_a_ring_that_the_network_holds_up():
    auto, ring = long_plan(cp=32), long_plan(cp=32, cp_algorithm="ring")
    assert (auto.context.algorithm, auto.context.ulysses) == ("hybrid", 8)
    assert auto.estimate["step_s"] < ring.estimate["step_s"] / 1.1
    assert "ring +" in auto.reasons["cp_algorithm"]


@pytest.mark.parametrize("other", [dict(request={"mode": "callback"}), dict(job={"ragged_batches": True})])
def test_auto_stays_a_ring_in_place_of_nemos_callback_and_for_fine_tuning(other):
    assert long_plan(cp=32, **other).context == ContextParallelPlan(32)


def test_auto_keeps_the_ring_of_every_published_run():
    cases = [case for case in recommended_layouts() + published_runs() if case.layout.cp > 1]
    chosen = [decide_context(case.job, Hardware(case.gpu), case.layout, Decisions(Request())) for case in cases]
    assert {context.algorithm for context in chosen} == {"ring"}


def test_auto_takes_no_hybrid_that_would_overfill_the_gpu():
    plan = long_plan(cp=32)
    ring = estimate_memory(plan.job, GPUS["h100"], plan.layout, usual_overlaps(plan.job, GPUS["h100"], plan.layout))
    just_enough = replace(GPUS["h100"], memory_gib=ring.with_head_room_gib + 0.01)
    assert plan.context.hierarchical
    assert decide_context(plan.job, Hardware(just_enough), plan.layout, Decisions(Request())) == ContextParallelPlan(32)


def test_auto_takes_ulysses_for_a_sliding_window():
    assert long_plan(cp=2, config={"window_size": [4096, 0]}).context.algorithm == "ulysses"


def test_windows_follow_the_nodes_and_spare_the_network():
    double, ring = (long_plan(cp=32, link_gbps=100, cp_algorithm=name) for name in ("double_ring", "ring"))
    assert double.context.window == 8
    assert double.estimate["exposed_communication_s"]["cp"] < ring.estimate["exposed_communication_s"]["cp"] / 2


def test_a_hybrid_keeps_more_activations_than_either_of_its_parts():
    ring, ulysses, hybrid = (long_plan(ulysses=size).estimate["peak_memory_gib"] for size in (1, 8, 2))
    assert hybrid > ulysses > ring


@pytest.mark.parametrize("keys", [dict(cp_algorithm="double_ring"), dict(cp_send_recv_overlap=True), NO_TE])
def test_our_attention_runs_where_te_cannot_and_the_plan_says_so(keys):
    plan = long_plan(**keys)
    assert plan.ok
    assert plan.context.own_attention
    assert plan.context.send_recv_groups == ("cp_send_recv_overlap" in keys)
    assert "never across several" in message(plan, "cp-own-attention")


@pytest.mark.parametrize(
    ("keys", "code", "shown", "algorithm"),
    [
        (dict(cp_algorithm="hybrid", ulysses=3), "cp-ulysses", "choose from 2, 4.", "hybrid"),
        (dict(cp_algorithm="hybrid", ulysses=8), "cp-ulysses", "ulysses=8", "hybrid"),
        (dict(cp_algorithm="hybrid", ulysses=4, tp=4), "cp-ulysses", "8 KV groups", "hybrid"),
        (dict(cp_algorithm="ring", ulysses=2), "cp-ulysses", "choose from 1.", "ring"),
        (dict(cp_algorithm="ulysses", tp=8, cp=4), "cp-ulysses", "Change tp or cp", "ring"),
        (dict(cp_window=3), "cp-window", "Choose from 2, 4.", "double_ring"),
        (dict(cp_algorithm="double_ring", cp_window=8), "cp-window", "cp_window=8", "double_ring"),
        (dict(cp_algorithm="double_ring", cp=2, tp=4), "cp-window", "length, 2,", "ring"),
        (dict(cp_algorithm="ulysses", cp_window=2), "cp-window", "turned off", "ulysses"),
        (dict(cp_algorithm="ulysses", cp_send_recv_overlap=True), "cp-twin-groups", "no ring", "ulysses"),
        (dict(cp_algorithm="hybrid", cp=1, tp=8), "cp-unused", "cp_algorithm=hybrid", "ring"),
        (dict(ulysses=1, cp_window=2, config={"attention_dropout": 0.1}), "cp-attention", "is 0.1", "ring"),
        (dict(ulysses=2, cp_send_recv_overlap=True, cuda_graphs=True), "cp-attention", "cuda_graphs=false", "hybrid"),
        (dict(cp_algorithm="ring", config={"cp_comm_type": "a2a"}), "cp-comm-type", "gives way", "ring"),
        (dict(config={"cp_comm_type": "all_gather"}, **NO_TE), "cp-comm-type", "becomes a ring", "ring"),
    ],
)
def test_what_cannot_run_is_corrected_or_with_strict_refused(keys, code, shown, algorithm):
    plan = long_plan(**keys)
    assert (codes(plan, "warning"), codes(plan, "error")) == ({code}, set())
    assert shown in message(plan, code)
    assert plan.context.algorithm == algorithm
    assert codes(long_plan(strict=True, **keys), "error") == {code}


@pytest.mark.parametrize(
    ("keys", "code", "shown"),
    [
        (dict(config={"cp_comm_type": "a2a+p2p"}), "cp-hierarchy-missing", "local shard"),
        (dict(config={"cp_comm_type": "a2a+p2p", SIZES: [2, 2]}), "cp-hierarchy-missing", "[2, 4]"),
        (dict(config={"cp_comm_type": "a2a+p2p", SIZES: [0]}), "cp-hierarchy-missing", "[2, 4]"),
        (
            dict(config={"cp_comm_type": "a2a+p2p", SIZES: [2, 4]}, request={"mode": "stock"}),
            "cp-hierarchy-missing",
            "with_overlap",
        ),
        (dict(request={"mode": "stock"}, **NO_TE), "cp-needs-te", "cp=1"),
        (dict(config={"attention_dropout": 0.1}, **NO_TE), "cp-attention", "Set that to 0"),
        (dict(config={"window_size": [128, 0]}, **NO_TE), "cp-attention", "window_size"),
        (dict(job={"precision": "fp32"}, **NO_TE), "cp-attention", "bf16"),
        (dict(config={"attention_backend": "local"}), "cp-attention", "attention_backend=local"),
    ],
)
def test_what_would_train_wrongly_is_refused(keys, code, shown):
    plan = long_plan(**keys)
    assert code in codes(plan, "error")
    assert shown in message(plan, code)


@pytest.mark.parametrize("mode", ["tuned", "callback"])
@pytest.mark.parametrize(("kind", "sizes"), [("p2p", None), ("all_gather", None), ("a2a", None), ("a2a+p2p", [4, 2])])
def test_the_models_own_config_is_followed(mode, kind, sizes):
    plan = long_plan(config={"cp_comm_type": kind, SIZES: sizes}, request={"mode": mode})
    assert not codes(plan)
    assert plan.context.comm_type == kind
    assert sizes in (None, [plan.context.ulysses, plan.context.ring])
    assert plan.origins["cp_algorithm"] == "user"


def test_any_keys_on_any_layout_give_a_context_that_can_be_built():
    algorithms = ("auto", "ring", "ulysses", "hybrid", "double_ring")
    for algorithm, ulysses, window, (tp, cp) in product(
        algorithms, (None, 1, 2, 5), (None, 1, 2, 7), ((1, 4), (2, 16), (3, 6), (16, 2))
    ):
        keys = dict(cp_algorithm=algorithm, ulysses=ulysses, cp_window=window, cp_send_recv_overlap=window == 1)
        plan = long_plan(tp=tp, cp=cp, job={"variants": ()}, **keys)
        context = plan.context
        assert context.ulysses * context.ring == cp
        assert context.ulysses == 1 or 8 % (tp * context.ulysses) == 0
        assert context.window == 1 or (context.ring % context.window == 0 and context.window < context.ring)
        assert all(plan.reasons[name] for name in context.values())


def test_ranks_with_different_contexts_do_not_agree():
    assert long_plan(ulysses=2).fingerprint != long_plan(ulysses=4).fingerprint


@pytest.mark.parametrize("name", ["llama31_8b", "llama31_70b", "llama31_405b"])
@pytest.mark.parametrize("gpu", ["h100", "b200", "gb200"])
@pytest.mark.parametrize("seq_length", [32768, 131072])
def test_long_sequences_get_a_plan_that_fits(name, gpu, seq_length):
    plan = plan_of(name, gpu, seq_length=seq_length)
    assert not codes(plan)
    overlaps = replace(usual_overlaps(plan.job, GPUS[gpu], plan.layout), context=plan.context)
    assert fits(estimate_memory(plan.job, GPUS[gpu], plan.layout, overlaps), GPUS[gpu])


def test_the_search_offers_only_layouts_that_can_run_the_algorithm():
    job, gpu = plan_of("llama31_70b", seq_length=32768).job, GPUS["h100"]
    assert any(layout.cp < 4 for layout in ranked(job, gpu, {}))
    assert min(layout.cp for layout in ranked(job, gpu, {"cp_algorithm": "double_ring"})) == 4
    for layout in ranked(job, gpu, {"cp_algorithm": "ulysses"}, 5):
        assert layout.cp > 1
        assert 8 % (layout.tp * layout.cp) == 0
    # Where none can, the resolver is left to say why.
    assert ranked(job, gpu, {"tp": 8, "cp_algorithm": "ulysses"}, 1) == ranked(job, gpu, {"tp": 8}, 1)


def test_at_a_pinned_cp_the_search_leaves_room_for_a_hybrid():
    plan = plan_of("llama31_8b", seq_length=131072, num_nodes=4, tp=1, cp=32)
    assert not codes(plan)
    assert plan.context == ContextParallelPlan(32, ulysses=8)
