"""What to try next, from what a run measured."""

import contextlib
import shlex
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, note
from nemo_overlap.plan.parsing.pipeline_split import AUTO
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.report.breakdown import Breakdown, slowest
from nemo_overlap.report.changes import Changes, Option
from nemo_overlap.report.runs import Run
from nemo_overlap.status.reading import read_status

_EXPOSED_SHARE = 0.05  # of the traced time; less is not worth another run
_VISIBLE_GAIN = 0.0005  # less would be printed as 0.0%
_IDLE_SHARE = 0.2
_STRAGGLER = 1.1  # times the other ranks' median

_ABOUT = {
    "dp": "Gathers overlap only a step's first forward pass, and reductions only its last backward pass.",
    "tp": "Before Blackwell, it hides only with CUDA_DEVICE_MAX_CONNECTIONS=1.",
    "pp": "This includes the bubble, when a stage waits to receive.",
    "cp": "Each rank has too little attention to hide its exchange.",
    "ep": "The experts' all-to-alls are fastest where their group stays within NVLink.",
}
_BUCKETS = "If the network is slower than planned, set link_gbps, so that the buckets suit it."
_KEEPS_ITS_LAYOUT = "The run's checkpoint loads only into this layout, so leave it as it is."
_NO_GAIN = "The planner predicts no gain from any key."
_UNKNOWN_GROUP = "The trace does not say which parallelism it serves."

_LARGER, _SMALLER = "larger", "smaller"
_Move = tuple[Setting[Any], Any]  # a key, and its new value or the direction in which a size moves
_WOULD_HELP: dict[str, tuple[_Move, ...]] = {
    "dp": (
        (OverlapSettings.overlap_grad_reduce, True),
        (OverlapSettings.overlap_param_gather, True),
        (Layout.micro_batch_size, _LARGER),
    ),
    "tp": ((OverlapSettings.tp_comm_overlap, True), (Layout.tp, _SMALLER), (Layout.micro_batch_size, _LARGER)),
    "pp": (
        (OverlapSettings.overlap_p2p_comm, True),
        (OverlapSettings.overlap_p2p_comm_warmup_flush, True),
        (Layout.vp, _LARGER),
        (Layout.pp, _SMALLER),
    ),
    "cp": ((Layout.cp, _SMALLER),),
    "ep": ((OverlapSettings.ep_overlap, True), (Layout.ep, _SMALLER)),
}
_FOR_AN_IDLE_GPU: tuple[_Move, ...] = ((Layout.cuda_graphs, True), (Layout.micro_batch_size, _LARGER))
_FOR_A_SLOW_STAGE: tuple[_Move, ...] = ((Layout.pipeline_split, AUTO),)


def advise(ranks: list[Breakdown], run: Run | None) -> Iterator[Finding]:
    """Advises on the traces of one run, or for those that belong to none."""
    changes = Changes(run)
    if run:
        yield from _against_estimate(run, changes)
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
            remedy = _remedy(kind, changes)
            yield note("exposed-communication", f"Exposed {kind} takes {share:.0%} of the time. {remedy}")
    if (idle := sum(each.idle_s for each in ranks if each.device == "gpu") / traced_s) >= _IDLE_SHARE:
        remedy = f"Check the data loader; profiling adds to it too. {_to_try(_FOR_AN_IDLE_GPU, changes, 'launch')}"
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
        return f"{_UNKNOWN_GROUP} {_to_try((), changes)}" if changes.can_be_planned else _UNKNOWN_GROUP
    about = f"{_ABOUT[kind]} {_BUCKETS}" if kind == "dp" and not changes.keeps_its_layout else _ABOUT[kind]
    return f"{about} {_to_try(_WOULD_HELP[kind], changes, kind)}"


def _to_try(moves: Iterable[_Move], changes: Changes, part: str | None = None) -> str:
    """`part` is that of the estimated step which the advice is to shorten."""
    open_moves = [(setting, to) for setting, to in moves if _is_open(setting, to, changes)]
    if changes.can_be_planned:
        if option := _best_option(open_moves, changes, part):
            return f"Try {option.keys}, for which the planner predicts {option.gain:.1%} more tokens a second."
    elif open_moves:
        named = (f"a {to} {key.name}" if to in (_LARGER, _SMALLER) else f"{key.name}={to}" for key, to in open_moves)
        unknown = "The gain is predicted only for a run of one of our recipes on GPUs."
        advice = f"Try {' or '.join(named)}, if the model and its memory allow. {unknown}"
        return f"{_KEEPS_ITS_LAYOUT} {advice}" if changes.keeps_its_layout else advice
    if changes.keeps_its_layout:
        return _KEEPS_ITS_LAYOUT
    if changes.plan and changes.plan.framework == "bridge":  # which refuses the key tuned
        return _NO_GAIN
    return f"{_NO_GAIN} `nemo-overlap tune` measures the choices, for the key tuned."


def _best_option(moves: list[_Move], changes: Changes, part: str | None) -> Option | None:
    tried = (Pins().pin(setting, value) for setting, to in moves for value in _values(setting, to, changes))
    # The trace has shown what an overlap that is off costs, so any predicted gain is enough to turn it on.
    switches = (Pins().pin(setting, to) for setting, to in moves if setting in settings_of(OverlapSettings))
    if option := changes.best_of(tried) or changes.best_of(switches, least_gain=_VISIBLE_GAIN):
        return option
    whole = changes.best_layout
    return whole if whole and part in (None, *whole.shortened) else None


def _is_open(setting: Setting[Any], to: Any, changes: Changes) -> bool:
    now = _value_in_force(setting, changes)
    return not changes.binds(setting) and now != (1 if to == _SMALLER else to)


def _value_in_force(setting: Setting[Any], changes: Changes) -> Any:
    return (changes.plan.layout | changes.plan.settings).get(setting.name) if changes.plan else None


def _values(setting: Setting[Any], to: Any, changes: Changes) -> Iterable[Any]:
    now = _value_in_force(setting, changes)
    if to == _LARGER:
        return range(now + 1, 4 * now + 1)
    return range(now - 1, 0, -1) if to == _SMALLER else [to]


def _against_estimate(run: Run, changes: Changes) -> Iterator[Finding]:
    if not (run.plan and run.outcome and (estimated := run.plan.estimate.step_s)):
        return
    excess, usual = run.outcome.step_s / estimated - 1, run.plan.estimate.p90_error
    if excess > usual:
        message = (
            f"A step took {excess:.0%} longer than estimated; nine in ten published runs are within {usual:.0%}. "
            "Look for a kind of communication that exceeds its estimate, a slow rank, or an idle GPU."
        )
        yield note("slower-than-planned", f"{message} {_to_try((), changes)}" if changes.can_be_planned else message)


def _straggler(ranks: list[Breakdown], changes: Changes) -> Iterator[Finding]:
    if (worst := slowest(ranks)) is None or worst.device == "cpu":  # CPU ranks take turns on their cores
        return

    def excess_over(others: list[Breakdown]) -> float | None:
        usual = statistics.median(each.a_step(each.compute_s) for each in others) if others else 0
        ratio = worst.a_step(worst.compute_s) / usual if usual else 0
        return ratio - 1 if ratio >= _STRAGGLER else None

    others = [each for each in ranks if each.rank != worst.rank]
    peers = [each for each in others if each.stage == worst.stage]
    node = f"Check that node's clocks and temperature, or put {worst.node or 'it'} in the executor's exclude."
    if excess := excess_over(peers):
        among = "the others" if worst.stage is None else "the others of its stage"
        yield note("slow-rank", f"{worst.title} computes {excess:.0%} longer than {among}, who wait. {node}")
    elif excess := excess_over([each for each in others if each.stage != worst.stage]):
        whose = "So does its whole stage." if peers else f"No other rank of its stage was traced. {node} Otherwise:"
        message = f"{worst.title} computes {excess:.0%} longer than the other stages, which wait. {whose}"
        yield note("slow-rank", f"{message} {_to_try(_FOR_A_SLOW_STAGE, changes)}")
