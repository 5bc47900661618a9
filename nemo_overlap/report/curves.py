"""A run's loss, step time and memory as lines, thinned so that the page stays small."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from nemo_overlap.node.history import Entry
from nemo_overlap.plan.records.hardware import CPU
from nemo_overlap.report.runs import Estimate, Run

WIDTH, HEIGHT = 1000, 100  # of a chart's own coordinates
_COLUMNS = 500
_FIRST_STEPS = 3  # of a start; they compile kernels, and would flatten the curve of the others

_Point = tuple[int, float]


class Mark(NamedTuple):
    x: float
    words: str


class Curve(NamedTuple):
    title: str
    low: str
    high: str
    lines: list[str]  # the points of an SVG polyline, for each start of the run
    estimate_y: float | None


class Curves(NamedTuple):
    title: str
    first_step: int
    last_step: int
    curves: list[Curve]
    saves: list[Mark]
    restarts: list[Mark]
    not_finite: list[Mark]


def curves_of(run: Run) -> Curves | None:
    histories = [start.history for start in run.starts]
    if not (steps := [entry.step for history in histories for entry in history]):
        return None
    axis = _Axis(min(steps) - 1, max(steps))
    trained = [[entry for entry in history if not entry.saved] for history in histories]
    estimate = run.plan.estimate if run.plan else Estimate()
    on_gpus = run.plan is None or run.plan.gpu != CPU.key

    def points(value: Callable[[Entry], float | None], skip: int = 0) -> list[list[_Point]]:
        kept = (entries[skip:] or entries for entries in trained)
        return [[(each.step, known) for each in entries if (known := value(each)) is not None] for entries in kept]

    step_title = f"Seconds a step, without saves, validation and the first {_FIRST_STEPS} steps of each start"
    curves = [
        _curve("Loss", points(lambda entry: entry.loss), axis),
        _curve(step_title, points(lambda entry: entry.step_s, _FIRST_STEPS), axis, estimate.step_s, True),
        _curve(
            "Rank 0's peak GPU memory since its start, in GiB",
            points(lambda entry: entry.gpu_gib if on_gpus else None),
            axis,
            estimate.peak_memory_gib,
            True,
        ),
        _curve("Rank 0's host memory, in GiB", points(lambda entry: entry.host_gib), axis, from_zero=True),
    ]
    saves = [entry.step for history in histories for entry in history if entry.saved]
    not_finite = [entry.step for entries in trained for entry in entries if entry.not_finite]
    return Curves(
        f"{run.title}, in {run.folder}",
        axis.first,
        axis.last,
        [curve for curve in curves if curve],
        axis.marks(saves, "A save at step {:,}"),
        list(_restarts(run, axis)),
        axis.marks(not_finite, "The loss is not finite at step {:,}"),
    )


class _Axis(NamedTuple):
    first: int
    last: int

    def x(self, step: int) -> float:
        return round(WIDTH * (step - self.first) / (self.last - self.first), 1)

    def column(self, step: int) -> int:
        return _COLUMNS * (step - self.first) // (self.last - self.first)

    def marks(self, steps: list[int], words: str) -> list[Mark]:
        one_a_column = {self.column(step): step for step in sorted(steps, reverse=True)}
        return [Mark(self.x(step), words.format(step)) for step in sorted(one_a_column.values())]


def _curve(
    title: str, lines: list[list[_Point]], axis: _Axis, estimate: float | None = None, from_zero: bool = False
) -> Curve | None:
    if not (values := [value for line in lines for _, value in line]):
        return None
    low, high = 0 if from_zero else min(values), max(*values, estimate or -math.inf)
    if from_zero:
        high *= 1.05

    def y(value: float) -> float:
        return round(HEIGHT * (high - value) / (high - low), 1) if high > low else HEIGHT / 2

    drawn = [" ".join(f"{axis.x(step)},{y(value)}" for step, value in _thinned(line, axis)) for line in lines if line]
    return Curve(title, f"{low:.4g}", f"{high:.4g}", drawn, y(estimate) if estimate else None)


def _thinned(line: list[_Point], axis: _Axis) -> Iterator[_Point]:
    """Keeps each column's lowest and highest point, so that no spike is lost. A lone point is doubled, to be drawn."""
    for _, column in groupby(line, key=lambda point: axis.column(point[0])):
        by_value = sorted(column, key=lambda point: point[1])
        yield from sorted([by_value[0], by_value[-1]])


def _restarts(run: Run, axis: _Axis) -> Iterator[Mark]:
    step = axis.first
    for earlier, start in pairwise(run.starts):
        step = start.history[0].step - 1 if start.history else earlier.history[-1].step if earlier.history else step
        yield Mark(axis.x(step), f"A restart from step {step:,}. {earlier.failure or ''}".strip())
