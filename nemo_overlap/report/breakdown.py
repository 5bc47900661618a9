"""Where one rank's time went. The fields are those of `report --json`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nemo_overlap.report.activity import Activity, Transfer
from nemo_overlap.report.intervals import Interval, length, union, without
from nemo_overlap.report.kinds import stage_of
from nemo_overlap.report.trace import Trace

_NAMES_SHOWN = 8
_NAME_LENGTH = 200


@dataclass(frozen=True, eq=False)
class Traffic:
    communication_s: float
    hidden_s: float  # compute ran at the same time
    exposed_s: float
    hidden_percent: float | None  # None without communication


@dataclass(frozen=True, eq=False)  # two ranks with the same figures are still two
class Breakdown(Traffic):
    rank: int | None
    world_size: int | None
    stage: int | None  # of the pipeline
    node: str | None
    gpu: int | None  # where its file has a trace for each GPU
    file: str
    run: str | None  # the folder of the run that recorded it
    device: str
    steps: int
    span_s: float
    compute_s: float
    idle_s: float  # compute, exposed and idle time make up the span
    by_kind: dict[str, Traffic]
    by_name: dict[str, Traffic]  # the most exposed few

    def a_step(self, seconds: float) -> float:
        return seconds / max(1, self.steps)

    @property
    def label(self) -> str:
        if self.rank is not None:
            return str(self.rank)
        return "?" if self.gpu is None else f"GPU {self.gpu}"

    @property
    def place(self) -> str:
        return ", ".join(filter(None, [None if self.stage is None else f"stage {self.stage}", self.node]))

    @property
    def title(self) -> str:
        return f"Rank {self.label} ({self.place})" if self.place else f"Rank {self.label}"


def break_down(activity: Activity, trace: Trace, run: str | None) -> Breakdown:
    pauses = activity.pauses()
    activity = activity.without(pauses)
    whole = _traffic(activity.transfers, activity.compute)
    span_s, compute_s = length(without([span_of(activity)], pauses)) / 1e6, length(activity.compute) / 1e6
    by_name = _grouped(activity, lambda transfer: transfer.name[:_NAME_LENGTH])
    return Breakdown(
        **vars(whole),
        rank=trace.rank,
        world_size=trace.world_size,
        stage=stage_of(trace),
        node=trace.node,
        gpu=trace.gpu,
        file=str(trace.path),
        run=run,
        device=activity.device,
        steps=len(activity.steps),
        span_s=span_s,
        compute_s=compute_s,
        idle_s=max(0.0, span_s - compute_s - whole.exposed_s),
        by_kind=_grouped(activity, lambda transfer: transfer.kind),
        by_name=dict(list(by_name.items())[:_NAMES_SHOWN]),
    )


def span_of(activity: Activity) -> Interval:
    """Returns the interval from the first kernel or transfer to the last.

    A step's marker does not count: it is on the host, which runs ahead of a GPU.
    """
    known = [*activity.compute[:1], *activity.compute[-1:], *(transfer[:2] for transfer in activity.transfers)]
    return min((start for start, _ in known), default=0.0), max((end for _, end in known), default=0.0)


def busy(transfers: Iterable[Transfer]) -> list[Interval]:
    return union((transfer.start, transfer.end) for transfer in transfers)


def slowest(ranks: list[Breakdown]) -> Breakdown | None:
    """Returns the rank that computes longest, if the traces are of several ranks of one job.

    Their steps are equally long, since the others wait inside collectives.
    """
    jobs = {(each.run, each.world_size) for each in ranks}
    if len(jobs) > 1 or len({each.rank for each in ranks} - {None}) < 2:
        return None
    return max(ranks, key=lambda each: each.a_step(each.compute_s))


def _traffic(transfers: Iterable[Transfer], compute: list[Interval]) -> Traffic:
    intervals = busy(transfers)
    total, exposed = length(intervals), length(without(intervals, compute))
    hidden = max(0.0, total - exposed)
    return Traffic(total / 1e6, hidden / 1e6, exposed / 1e6, round(100 * hidden / total, 2) if total else None)


def _grouped(activity: Activity, key: Callable[[Transfer], str]) -> dict[str, Traffic]:
    """Returns the traffic of each group of transfers with one `key`, the most exposed first."""
    groups = defaultdict(list)
    for transfer in activity.transfers:
        groups[key(transfer)].append(transfer)
    traffic = {name: _traffic(transfers, activity.compute) for name, transfers in groups.items()}
    return dict(sorted(traffic.items(), key=lambda item: -item[1].exposed_s))
