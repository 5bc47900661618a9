"""What to try next, from what a run measured."""

import statistics
from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, note
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.report.breakdown import Breakdown, slowest
from nemo_overlap.report.runs import Planned, Run

_EXPOSED_SHARE = 0.05  # of the traced time; less is not worth another run
_IDLE_SHARE = 0.2
_STRAGGLER = 1.1  # times the other ranks' median

_SWITCHES = {
    "dp": (OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather),
    "tp": (OverlapSettings.tp_comm_overlap,),
    "pp": (OverlapSettings.overlap_p2p_comm,),
}
_REMEDIES = {
    "dp": "Give link_gbps= the rate that the network really reaches, so that the buckets suit it. Only one micro-batch "
    "a step can hide this traffic, so a larger micro_batch_size hides more, and a larger global batch dilutes it.",
    "tp": "Try a smaller tp, or a larger micro_batch_size. Before Blackwell, check CUDA_DEVICE_MAX_CONNECTIONS=1.",
    "pp": "This includes the bubble, when a stage waits to receive. Try a larger vp or batch, or a smaller pp.",
    "cp": "Each rank has too little attention to hide its exchange. Try a smaller cp, or keep its group within a node.",
    "ep": "The experts' all-to-alls block. Try a smaller ep, or keep its group within NVLink.",
}
_UNKNOWN_GROUP = "The trace does not say which parallelism it serves. `nemo-overlap explain` shows what can overlap."


def advise(ranks: list[Breakdown], run: Run | None) -> Iterator[Finding]:
    """Advises on the traces of one run, or for those that belong to none."""
    plan = run.plan if run else None
    if run:
        yield from _against_estimate(run)
    if run and not ranks:
        yield note("no-traces", "This run has no trace. Add profile_steps=5-7 to see what overlapped.")
    traced_s = sum(each.span_s for each in ranks)
    if not traced_s:
        return
    exposed_s: dict[str, float] = {}
    for each in ranks:
        for kind, traffic in each.by_kind.items():
            exposed_s[kind] = exposed_s.get(kind, 0) + traffic.exposed_s
    for kind, seconds in sorted(exposed_s.items(), key=lambda item: -item[1]):
        if (share := seconds / traced_s) >= _EXPOSED_SHARE:
            yield note("exposed-communication", f"Exposed {kind} takes {share:.0%} of the time. {_remedy(kind, plan)}")
    if (idle := sum(each.idle_s for each in ranks if each.device == "gpu") / traced_s) >= _IDLE_SHARE:
        remedy = "Check the data loader, or try cuda_graphs=True or a larger micro_batch_size. Profiling adds to it."
        yield note("gpu-idle", f"No kernel runs for {idle:.0%} of the time: the GPU waits for the host. {remedy}")
    yield from _straggler(ranks, plan)


def _remedy(kind: str, plan: Planned | None) -> str:
    if plan and (off := [each.name for each in _SWITCHES.get(kind, ()) if plan.settings.get(each.name) is False]):
        return f"Try {off[0]}=True. The plan had it off: {plan.reasons.get(off[0], 'no reason was recorded.')}"
    return _REMEDIES.get(kind, _UNKNOWN_GROUP)


def _against_estimate(run: Run) -> Iterator[Finding]:
    if not (run.plan and run.outcome and (estimated := run.plan.estimate.step_s)):
        return
    excess, usual = run.outcome.step_s / estimated - 1, run.plan.estimate.p90_error
    if excess > usual:
        message = (
            f"A step took {excess:.0%} longer than estimated; nine in ten published runs are within {usual:.0%}. "
            "Look for a kind of communication that exceeds its estimate, a slow rank, or an idle GPU."
        )
        yield note("slower-than-planned", message)


def _straggler(ranks: list[Breakdown], plan: Planned | None) -> Iterator[Finding]:
    if (worst := slowest(ranks)) is None or worst.device == "cpu":  # CPU ranks take turns on their cores
        return
    usual = statistics.median(each.a_step(each.compute_s) for each in ranks if each.rank != worst.rank)
    if usual and (ratio := worst.a_step(worst.compute_s) / usual) >= _STRAGGLER:
        remedy = "Check that node's clocks and temperature, and that its share of the work is even."
        if plan and plan.layout.get(Layout.pp.name, 1) != 1:
            remedy = f"If its whole stage is as slow, give that stage fewer layers. {remedy}"
        yield note(
            "slow-rank", f"Rank {worst.label} computes {ratio - 1:.0%} longer than the others, who wait. {remedy}"
        )
