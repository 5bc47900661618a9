"""What to try next, from what a run measured."""

import contextlib
import shlex
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, note
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.report.breakdown import Breakdown, slowest
from nemo_overlap.report.changes import Changes
from nemo_overlap.report.runs import Run
from nemo_overlap.status.reading import read_status

_EXPOSED_SHARE = 0.05  # of the traced time; less is not worth another run
_IDLE_SHARE = 0.2
_STRAGGLER = 1.1  # times the other ranks' median

_SWITCHES = {
    "dp": (OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather),
    "tp": (OverlapSettings.tp_comm_overlap,),
    "pp": (OverlapSettings.overlap_p2p_comm,),
}
_ABOUT = {
    "dp": "Only one micro-batch a step can hide this traffic.",
    "tp": "Before Blackwell, check CUDA_DEVICE_MAX_CONNECTIONS=1.",
    "pp": "This includes the bubble, when a stage waits to receive.",
    "cp": "Each rank has too little attention to hide its exchange. Keep its group within a node.",
    "ep": "The experts' all-to-alls block. Keep their group within NVLink.",
}
_LARGER, _SMALLER = "larger", "smaller"
_WOULD_HELP: dict[str, tuple[tuple[Setting[int], str], ...]] = {
    "dp": ((Layout.micro_batch_size, _LARGER),),
    "tp": ((Layout.tp, _SMALLER), (Layout.micro_batch_size, _LARGER)),
    "pp": ((Layout.vp, _LARGER), (Layout.pp, _SMALLER)),
    "cp": ((Layout.cp, _SMALLER),),
    "ep": ((Layout.ep, _SMALLER),),
}
_BUCKETS = "Give link_gbps= the rate that the network really reaches, so that the buckets suit it."
_UNKNOWN_GROUP = "The trace does not say which parallelism it serves. `nemo-overlap explain` shows what can overlap."


def advise(ranks: list[Breakdown], run: Run | None) -> Iterator[Finding]:
    """Advises on the traces of one run, or for those that belong to none."""
    changes = Changes(run)
    if run:
        yield from _against_estimate(run)
    if run and (failure := failure_in(Path(run.folder))):
        yield failure
    elif run and not ranks:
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
            yield note(
                "exposed-communication", f"Exposed {kind} takes {share:.0%} of the time. {_remedy(kind, changes)}"
            )
    if (idle := sum(each.idle_s for each in ranks if each.device == "gpu") / traced_s) >= _IDLE_SHARE:
        options = [f"{Layout.cuda_graphs.name}=True"] if _may_turn_on(Layout.cuda_graphs, changes) else []
        options += _resized([(Layout.micro_batch_size, _LARGER)], changes)
        remedy = f"Check the data loader; profiling adds to it too. {_to_try(options, changes)}"
        yield note("gpu-idle", f"No kernel runs for {idle:.0%} of the time: the GPU waits for the host. {remedy}")
    yield from _straggler(ranks, changes)


def failure_in(folder: Path) -> Finding | None:
    with contextlib.suppress(JobError):
        if read_status(folder).state == "failed":
            command = f"nemo-overlap status {shlex.quote(str(folder))}"
            return note("run-failed", f"This run has failed. For the cause and what to do, run: {command}")
    return None


def _remedy(kind: str, changes: Changes) -> str:
    if kind not in _ABOUT:
        return _UNKNOWN_GROUP
    if plan := changes.plan:
        for switch in _SWITCHES.get(kind, ()):
            if plan.settings.get(switch.name) is False and _may_turn_on(switch, changes):
                reason = plan.reasons.get(switch.name, "no reason was recorded.")
                return f"Try {switch.name}=True. The plan had it off: {reason}"
    about = _ABOUT[kind]
    if kind == "dp" and not changes.keeps_its_layout:
        about = f"{about} {_BUCKETS}"
    return f"{about} {_to_try(_resized(_WOULD_HELP[kind], changes), changes)}"


def _may_turn_on(switch: Setting[Any], changes: Changes) -> bool:
    if changes.plan and changes.plan.layout.get(switch.name):
        return False
    return changes.takes(switch, True) if changes.can_be_checked else not changes.binds(switch)


def _resized(sizes: Iterable[tuple[Setting[int], str]], changes: Changes) -> Iterator[str]:
    """Yields for each size the nearest value that the run can take or, if that cannot be checked, the direction."""
    for setting, direction in sizes:
        now = changes.plan.layout.get(setting.name) if changes.plan else None
        if changes.binds(setting) or (direction == _SMALLER and now == 1):
            continue
        if not (changes.can_be_checked and isinstance(now, int)):
            yield f"a {direction} {setting.name}"
            continue
        values = range(now + 1, 4 * now + 1) if direction == _LARGER else range(now - 1, 0, -1)
        if value := next((value for value in values if changes.takes(setting, value)), None):
            yield f"{setting.name}={value}"


def _to_try(options: Iterable[str], changes: Changes) -> str:
    if listed := " or ".join(options):
        return f"Try {listed}." if changes.can_be_checked else f"Try {listed}, if the model and its memory allow."
    if changes.keeps_its_layout:
        return "The run's checkpoint loads only into this layout, so leave it as it is."
    return "The run can take no single change of layout that would help; `nemo-overlap search` ranks whole layouts."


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


def _straggler(ranks: list[Breakdown], changes: Changes) -> Iterator[Finding]:
    if (worst := slowest(ranks)) is None or worst.device == "cpu":  # CPU ranks take turns on their cores
        return
    usual = statistics.median(each.a_step(each.compute_s) for each in ranks if each.rank != worst.rank)
    if usual and (ratio := worst.a_step(worst.compute_s) / usual) >= _STRAGGLER:
        remedy = "Check that node's clocks and temperature, and that its share of the work is even."
        if changes.plan and changes.plan.layout.get(Layout.pp.name, 1) != 1 and not changes.keeps_its_layout:
            remedy = f"If its whole stage is as slow, give that stage fewer layers. {remedy}"
        yield note(
            "slow-rank", f"Rank {worst.label} computes {ratio - 1:.0%} longer than the others, who wait. {remedy}"
        )
