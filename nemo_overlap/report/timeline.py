"""A trace as a few lanes of bars, thinned so that the page stays small."""

from collections.abc import Iterable
from typing import NamedTuple

from nemo_overlap.report.activity import Activity
from nemo_overlap.report.breakdown import busy, span_of
from nemo_overlap.report.intervals import without

_BARS_A_PAGE = 90_000  # about 3 MB, shared among all lanes


class Bar(NamedTuple):
    """One event, or several that were joined. Times are in microseconds from the start of the trace."""

    start: float
    end: float
    busy: float
    events: int
    name: int  # a place in the timeline's names


class Timeline(NamedTuple):
    span: float
    names: list[str]
    lanes: list[tuple[str, list[Bar]]]


def timeline_of(activity: Activity, traces_on_page: int) -> Timeline:
    origin, end = span_of(activity)
    kinds = sorted({transfer.kind for transfer in activity.transfers})
    most = _BARS_A_PAGE // (traces_on_page * (len(kinds) + 2))
    names: dict[str, int] = {}

    def bars(events: list[tuple[float, float, str]]) -> list[Bar]:
        shortest = (end - origin) / most if len(events) > most else 0
        return [
            Bar(
                round(start - origin, 1),
                round(stop - origin, 1),
                round(filled, 1),
                count,
                names.setdefault(name, len(names)),
            )
            for start, stop, filled, count, name in _joined(events, shortest)
        ]

    lanes = [("steps", bars(activity.steps))] if activity.steps else []
    lanes.append(("compute", bars([(*each, "compute") for each in activity.compute])))
    for kind in kinds:
        events = sorted((each.start, each.end, each.name[:200]) for each in activity.transfers if each.kind == kind)
        lanes.append((kind, bars(events)))
    if exposed := without(busy(activity.transfers), activity.compute):
        lanes.append(("exposed", bars([(*each, "communication with no compute beside it") for each in exposed])))
    return Timeline(end - origin, list(names), lanes)


def _joined(events: Iterable[tuple[float, float, str]], within: float) -> list[tuple[float, float, float, int, str]]:
    """Joins events that start within so long of the first, under its name, and counts the time that they fill."""
    joined: list[tuple[float, float, float, int, str]] = []
    for start, end, name in events:
        if joined and start - joined[-1][0] < within:
            first, last, filled, count, name = joined[-1]
            joined[-1] = first, max(last, end), filled + max(0, end - max(start, last)), count + 1, name
        else:
            joined.append((start, end, end - start, 1, name))
    return joined
