"""A report's figures as text, the same for the terminal and the page."""

from pathlib import Path
from typing import NamedTuple

from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.report import tunings
from nemo_overlap.report.breakdown import Breakdown, Traffic
from nemo_overlap.report.collect import Report

_TRAFFIC = ("communication", "hidden", "exposed", "hidden %")


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: tuple[int, ...]  # the others hold numbers


def trace_name(report: Report, trace: Breakdown) -> str:
    """Returns the trace's rank, with its file where the rank alone would be ambiguous."""
    ranks = [each.rank for each in report.ranks]
    if trace.rank is not None and ranks.count(trace.rank) == 1:
        return trace.label
    name = Path(trace.file).name
    names = [Path(each.file).name for each in report.ranks]
    shown = trace.file if names.count(name) > 1 else name
    return f"{trace.label} ({shown})"


def tables(report: Report) -> list[Table]:
    ranks = [(trace_name(report, each), each) for each in report.ranks]
    unit = "ms a step" if all(each.steps for each in report.ranks) else "ms a step, or in all where no step is marked"
    overview = [
        (
            name,
            each.device,
            str(each.steps or "-"),
            *_ms(each, each.span_s, each.compute_s, each.idle_s),
            *_traffic(each, each),
        )
        for name, each in ranks
    ]
    by_kind = [(name, kind, *_traffic(each, traffic)) for name, each in ranks for kind, traffic in each.by_kind.items()]
    all_tables = [
        Table(f"Each rank, in {unit}", ("rank", "on", "steps", "time", "compute", "idle", *_TRAFFIC), overview, (0, 1)),
        Table("By kind of communication", ("rank", "kind", *_TRAFFIC), by_kind, (0, 1)),
    ]
    for run in report.runs:
        rows: list[tuple[str, ...]] = [row.cells() for row in run.against_plan(report.ranks)]
        if run.outcome:
            rows.append(
                (
                    f"longest step, s (rank {run.outcome.slowest_rank})",
                    "-",
                    f"{run.outcome.slowest_rank_step_s:.3f}",
                )
            )
        all_tables.append(Table(f"{run.title}, in {run.folder}", ("", "estimated", "measured"), rows, (0,)))
    return [table for table in (*all_tables, *map(_trials, report.tunings)) if table.rows]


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


def most_exposed(report: Report) -> Table:
    rows = [
        (trace_name(report, each), name, *_traffic(each, traffic))
        for each in report.ranks
        for name, traffic in each.by_name.items()
    ]
    return Table("By kernel or call, the most exposed first", ("rank", "name", *_TRAFFIC), rows, (0, 1))


def headline(report: Report) -> str:
    sentences = []
    if total := sum(each.communication_s for each in report.ranks):
        hidden = sum(each.hidden_s for each in report.ranks)
        exposed = sum(each.exposed_s for each in report.ranks)
        share = exposed / sum(each.span_s for each in report.ranks)
        sentences.append(
            f"{hidden / total:.0%} of the communication was hidden; the rest took {share:.0%} of the time."
        )
    if report.slowest:
        sentences.append(f"Rank {report.slowest.label} is the slowest: it computes longest.")
    if any(each.device == "cpu" for each in report.ranks):
        sentences.append("A trace without kernels gives times on the CPU, which say nothing of a GPU.")
    return " ".join(sentences)


def _ms(trace: Breakdown, *seconds: float) -> tuple[str, ...]:
    return tuple(f"{trace.a_step(each) * 1e3:,.1f}" for each in seconds)


def _traffic(trace: Breakdown, traffic: Traffic) -> tuple[str, ...]:
    percent = "-" if traffic.hidden_percent is None else f"{traffic.hidden_percent:.2f}"
    return (*_ms(trace, traffic.communication_s, traffic.hidden_s, traffic.exposed_s), percent)
