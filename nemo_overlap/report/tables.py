"""A report's figures as text, the same for the terminal and the page."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.report import tunings
from nemo_overlap.report.breakdown import Breakdown, Traffic
from nemo_overlap.report.collect import Report
from nemo_overlap.report.notable import grouped

_TRAFFIC = ("communication", "hidden", "exposed", "hidden %")


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: tuple[int, ...]  # the others hold numbers

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.headers)) if any(row[index] for row in self.rows)]
        rows = [tuple(row[index] for index in kept) for row in self.rows]
        texts = tuple(place for place, index in enumerate(kept) if index in self.text_columns)
        return Table(self.title, tuple(self.headers[index] for index in kept), rows, texts)


class Tables:
    """`shown` are the ranks that get rows of their own."""

    def __init__(self, report: Report, shown: list[Breakdown]) -> None:
        self._report, self._shown = report, shown
        self.names = _names(report.ranks)
        is_marked = all(each.steps for each in report.ranks)
        self._unit = "ms a step" if is_marked else "ms a step, or in all where no step is marked"

    def main(self) -> list[Table]:
        count, shown = len(self._report.ranks), len(self._shown)
        which = "Each rank" if shown == count else f"The {shown} slowest or most exposed of {count:,} ranks"
        of_stages = [] if shown == count else [self._stages()]
        kinds = self._split("By kind of communication", "kind", lambda rank: rank.by_kind)
        tables = [*of_stages, self._ranks(which, self._shown), kinds, *self._runs()]
        return [table for table in (*tables, *map(_trials, self._report.tunings)) if table.rows]

    def every_rank(self) -> Table:
        return self._ranks("Each rank", self._report.ranks)

    def most_exposed(self) -> Table:
        return self._split("By kernel or call, the most exposed first", "name", lambda rank: rank.by_name)

    def _ranks(self, which: str, ranks: list[Breakdown]) -> Table:
        rows = [
            (
                self.names[each],
                "" if each.stage is None else str(each.stage),
                each.node or "",
                each.device,
                str(each.steps or "-"),
                *_ms(each.a_step(seconds) for seconds in (each.span_s, each.compute_s, each.idle_s)),
                *_traffic(each, each),
            )
            for each in ranks
        ]
        headers = ("rank", "stage", "node", "on", "steps", "time", "compute", "idle", *_TRAFFIC)
        return Table(f"{which}, in {self._unit}", headers, rows, (0, 1, 2, 3)).without_empty_columns()

    def _stages(self) -> Table:
        has_runs = len(self._report.ranks_by_run()) > 1
        stages = grouped(self._report.ranks, lambda each: (each.run, each.stage))
        parts = ("span_s", "compute_s", "idle_s", "communication_s", "hidden_s", "exposed_s")
        rows = [
            (
                (ranks[0].run or "-") if has_runs else "",
                "" if ranks[0].stage is None else str(ranks[0].stage),
                f"{len(ranks):,}",
                *_ms(fmean(each.a_step(getattr(each, part)) for each in ranks) for part in parts),
            )
            for ranks in stages
        ]
        headers = ("run", "stage", "ranks", "time", "compute", "idle", *_TRAFFIC[:-1])
        return Table(f"The mean of all ranks, in {self._unit}", headers, rows, (0, 1)).without_empty_columns()

    def _split(self, title: str, header: str, parts: Callable[[Breakdown], dict[str, Traffic]]) -> Table:
        rows = [
            (self.names[each], part, *_traffic(each, traffic))
            for each in self._shown
            for part, traffic in parts(each).items()
        ]
        return Table(title, ("rank", header, *_TRAFFIC), rows, (0, 1))

    def _runs(self) -> Iterable[Table]:
        ranks = self._report.ranks_by_run()
        for run in self._report.runs:
            rows: list[tuple[str, ...]] = [row.cells() for row in run.against_plan(ranks[run.folder])]
            yield Table(f"{run.title}, in {run.folder}", ("", "estimated", "measured"), rows, (0,))


def _names(ranks: list[Breakdown]) -> dict[Breakdown, str]:
    """Adds a trace's file where its rank alone would be ambiguous."""
    labels = Counter(each.label for each in ranks)
    file_names = Counter(Path(file).name for file in {each.file for each in ranks})

    def name(trace: Breakdown) -> str:
        if labels[trace.label] == 1 and (trace.rank, trace.gpu) != (None, None):
            return trace.label
        file_name = Path(trace.file).name
        return f"{trace.label} ({trace.file if file_names[file_name] > 1 else file_name})"

    return {each: name(each) for each in ranks}


def _trials(tuning: Tuning) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            row.name,
            str(row.trials),
            *(f"{seconds:.4g}" if seconds else "-" for seconds in (row.estimated_s, row.step_s)),
            "-" if row.gain is None else f"{row.gain:+.1%}",
            " to ".join(f"{gain:+.1%}" for gain in row.spread or ()) or "-",
            row.remark,
        )
        for row in tunings.rows_of(tuning)
    ]
    headers = ("candidate", "trials", "estimated, s", "measured, s", "gain", "of single steps", "")
    return Table(f"The trials of {tuning.title}", headers, rows, (0, 6))


def headline(report: Report) -> str:
    sentences = []
    if total := sum(each.communication_s for each in report.ranks):
        hidden = sum(each.hidden_s for each in report.ranks)
        exposed = sum(each.exposed_s for each in report.ranks)
        share = exposed / sum(each.span_s for each in report.ranks)
        sentences.append(
            f"{hidden / total:.0%} of the communication was hidden; the rest took {share:.0%} of the time."
        )
    if worst := report.slowest:
        sentences.append(f"{worst.title} is the slowest: it computes longest.")
    if any(each.device == "cpu" for each in report.ranks):
        sentences.append("A trace without kernels gives times on the CPU, which say nothing of a GPU.")
    return " ".join(sentences)


def _ms(seconds: Iterable[float]) -> tuple[str, ...]:
    return tuple(f"{each * 1e3:,.1f}" for each in seconds)


def _traffic(trace: Breakdown, traffic: Traffic) -> tuple[str, ...]:
    percent = "-" if traffic.hidden_percent is None else f"{traffic.hidden_percent:.2f}"
    return (*_ms(map(trace.a_step, (traffic.communication_s, traffic.hidden_s, traffic.exposed_s))), percent)
