"""Builds a whole report from the paths that a user names. One bad file never hides the good ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.plan.records.tuned_file import read_tuned_file
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.report import nsight
from nemo_overlap.report.activity import Activity, activity_of
from nemo_overlap.report.advice import advise
from nemo_overlap.report.breakdown import Breakdown, break_down, slowest
from nemo_overlap.report.files import find_files, is_run_file, read_traces, run_folder_of
from nemo_overlap.report.notable import MOST_SHOWN, notable
from nemo_overlap.report.runs import Run, read_run
from nemo_overlap.report.timeline import Timeline, timeline_of
from nemo_overlap.report.trace import Trace
from nemo_overlap.report.tunings import is_tuned_file, rows_of


@dataclass
class Report:
    ranks: list[Breakdown] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    timelines: dict[Breakdown, Timeline] = field(default_factory=dict)  # of the notable ranks
    tunings: list[Tuning] = field(default_factory=list)

    @property
    def slowest(self) -> Breakdown | None:
        return slowest(self.ranks)

    def ranks_by_run(self) -> dict[str | None, list[Breakdown]]:
        """Has every run's folder, and None if a trace belongs to no run."""
        ranks: dict[str | None, list[Breakdown]] = {run.folder: [] for run in self.runs}
        for each in self.ranks:
            ranks.setdefault(each.run, []).append(each)
        return ranks

    def to_dict(self) -> dict[str, Any]:
        """Returns what `report --json` prints; docs/report.md describes it."""
        ranks = self.ranks_by_run()
        runs = [
            {
                "folder": run.folder,
                "plan": msgspec.to_builtins(run.plan),
                "outcome": msgspec.to_builtins(run.outcome),
                "against_plan": [
                    {"name": row.name, "estimated": row.estimated, "measured": row.measured}
                    for row in run.against_plan(ranks[run.folder])
                ],
            }
            for run in self.runs
        ]
        tunings = [
            {"title": each.title, "state": each.state, "verdict": each.verdict}
            | {"candidates": list(map(asdict, rows_of(each)))}
            for each in self.tunings
        ]
        return {
            "format": 1,
            "ranks": [{"rank": each.rank} | asdict(each) for each in self.ranks],
            "slowest_rank": self.slowest.rank if self.slowest else None,
            "runs": runs,
            **({"tunings": tunings} if tunings else {}),
            "findings": [asdict(finding) for finding in self.findings],
        }


def collect(paths: Iterable[str | Path], max_mb: float, timelines: bool = False) -> Report:
    """Returns the report of the runs and traces in `paths`. Raises JobError only when there is nothing to report."""
    report = Report()
    files = find_files(paths, report.findings)
    for folder in dict.fromkeys(filter(None, map(run_folder_of, files))):
        run, findings = read_run(folder, histories=timelines)
        if run.plan or run.outcome:
            report.runs.append(run)
        report.findings += findings
    runs = {run.folder: run for run in report.runs}
    reader = _TraceReader(report, runs, max_mb)
    for path in (path for path in files if not is_run_file(path)):
        try:
            if path.suffix.lower() in nsight.REPORT_SUFFIXES:
                raise nsight.needs_export(path)
            if is_tuned_file(path):
                _add_tunings(report, path)
            else:
                reader.add(path, keep=timelines and len(files) <= MOST_SHOWN)
        except JobError as problem:
            report.findings += problem.findings
    if not (report.ranks or report.runs or report.tunings):
        raise JobError(*report.findings)

    report.ranks.sort(key=lambda each: (each.run or "", each.rank is None, each.rank or 0, each.file))
    if timelines:
        reader.draw(notable(report.ranks))
    for name, ranks in report.ranks_by_run().items():
        where = f"{name}: " if name and len(runs) > 1 else ""
        for finding in advise(ranks, runs.get(name or "")):
            report.findings.append(replace(finding, message=where + finding.message))
    return report


def _add_tunings(report: Report, path: Path) -> None:
    if not (tunings := read_tuned_file(path).tunings):
        raise JobError(
            error("nothing-to-report", f"{str(path)!r} holds no trial yet. Run its tuning again to fetch them.")
        )
    report.tunings += tunings


class _TraceReader:
    """Which ranks get a timeline is known only at the end. Of many files, those few are then read again."""

    def __init__(self, report: Report, runs: dict[str, Run], max_mb: float) -> None:
        self._report, self._runs, self._max_mb = report, runs, max_mb
        self._ranks_in: defaultdict[str, list[Breakdown]] = defaultdict(list)
        self._kept: dict[Breakdown, Activity] = {}

    def add(self, path: Path, keep: bool) -> None:
        folder = run_folder_of(path)
        for trace, activity in self._read(path):
            rank = break_down(activity, trace, str(folder) if folder else None)
            if run := self._runs.get(str(folder)):
                rank = run.with_place(rank)
            self._report.ranks.append(rank)
            self._report.findings += _warnings(trace, activity)
            self._ranks_in[rank.file].append(rank)
            if keep:
                self._kept[rank] = activity

    def draw(self, ranks: list[Breakdown]) -> None:
        for file in dict.fromkeys(each.file for each in ranks if each not in self._kept):
            again = zip(self._ranks_in[file], self._read(Path(file)), strict=False)
            self._kept |= {rank: activity for rank, (_, activity) in again if rank in ranks}
        self._report.timelines = {each: timeline_of(self._kept[each], len(ranks)) for each in ranks}

    def _read(self, path: Path) -> Iterator[tuple[Trace, Activity]]:
        run = self._runs.get(str(run_folder_of(path)))
        for trace in read_traces(path, self._max_mb):
            yield trace, activity_of(trace, run.parallelisms if run else set())


def _warnings(trace: Trace, activity: Activity) -> Iterator[Finding]:
    name = repr(str(trace.path)) + ("" if trace.gpu is None else f", GPU {trace.gpu},")
    if not activity.transfers:
        way_out = "Profile a job of several ranks; on GPUs, with ProfilerActivity.CUDA."
        yield warning("no-communication", f"{name} has no communication, so nothing could overlap. {way_out}")
    if trace.skipped:
        yield warning("events-skipped", f"{name} has {trace.skipped:,} malformed events, which the figures leave out.")
    if trace.graph_launches:
        missing = f"has {trace.graph_launches:,} launches of CUDA graphs without their kernels, which count as idle."
        yield warning("graphs-not-traced", f"{name} {missing} Record it with `nsys profile --cuda-graph-trace=node`.")
    if activity.other_gpus:
        message = f"covers {activity.other_gpus + 1} GPUs; the figures are those of the one with most kernels."
        yield warning("several-gpus", f"{name} {message}")
