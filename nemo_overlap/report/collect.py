"""Builds a whole report from the paths that a user names. One bad file never hides the good ones."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.plan.records.tuned_file import read_tuned_file
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.report.activity import activity_of
from nemo_overlap.report.advice import advise, failure_in
from nemo_overlap.report.breakdown import Breakdown, break_down, slowest
from nemo_overlap.report.runs import Run, read_run
from nemo_overlap.report.timeline import Timeline, timeline_of
from nemo_overlap.report.trace_file import TraceFile
from nemo_overlap.report.tunings import is_tuned_file, rows_of
from nemo_overlap.run_files import DUMPS_FOLDER, OUTCOME_FILE, RECORD_FILE, STATUS_FOLDER

_RUN_FILES = (RECORD_FILE, OUTCOME_FILE)
_NO_TRACES_IN = ("checkpoints", "wandb", STATUS_FOLDER, DUMPS_FOLDER)  # they hold other JSON


@dataclass
class Report:
    ranks: list[Breakdown] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    timelines: dict[str, Timeline] = field(default_factory=dict)  # by file
    tunings: list[Tuning] = field(default_factory=list)

    @property
    def slowest(self) -> Breakdown | None:
        return slowest(self.ranks)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `report --json` prints; docs/report.md describes it."""
        runs = [
            {
                "folder": run.folder,
                "plan": msgspec.to_builtins(run.plan),
                "outcome": msgspec.to_builtins(run.outcome),
                "against_plan": [
                    {"name": row.name, "estimated": row.estimated, "measured": row.measured}
                    for row in run.against_plan(self.ranks)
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
    files = _find_files(paths, report.findings)
    for folder in dict.fromkeys(filter(None, map(_run_folder, files))):
        run, findings = read_run(folder)
        if run.plan or run.outcome:
            report.runs.append(run)
        report.findings += findings
    traces = [path for path in files if not (path.name in _RUN_FILES and _run_folder(path))]
    for path in traces:
        try:
            if is_tuned_file(path):
                _add_tunings(report, path)
            else:
                _add_trace(report, path, max_mb, len(traces) if timelines else 0)
        except JobError as problem:
            report.findings += problem.findings
    if not (report.ranks or report.runs or report.tunings):
        raise JobError(*report.findings)

    report.ranks.sort(key=lambda each: (each.run or "", each.rank is None, each.rank or 0, each.file))
    runs = {run.folder: run for run in report.runs}
    for name in dict.fromkeys([*runs, *(each.run for each in report.ranks)]):
        where = f"{name}: " if name and len(runs) > 1 else ""
        for finding in advise([each for each in report.ranks if each.run == name], runs.get(name or "")):
            report.findings.append(replace(finding, message=where + finding.message))
    return report


def _find_files(paths: Iterable[str | Path], findings: list[Finding]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (pathlib's raises where access is denied)
        found = _json_files_under(path, findings) if is_folder else [path]
        if not found:
            message = f"{str(path)!r} holds no .json or .json.gz file. Name a run's folder, or its traces."
            failure = failure_in(path)
            findings.append(error("nothing-to-report", failure.message if failure else message))
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _json_files_under(top: Path, findings: list[Finding]) -> list[Path]:
    def unreadable(problem: OSError) -> None:
        findings.append(error("bad-file", f"{problem.filename!r} cannot be read: {problem.strerror}. Check the path."))

    found = []
    for folder, folders, names in os.walk(top, onerror=unreadable):
        folders[:] = sorted(name for name in folders if name not in _NO_TRACES_IN and not name.startswith("."))
        wanted = [name for name in names if name.lower().endswith((".json", ".json.gz")) and name[0] != "."]
        found += [Path(folder, name) for name in sorted(wanted)]
    return found


def _run_folder(file: Path) -> Path | None:
    beside = file.parent.parent if file.parent.name == "traces" else file.parent
    return beside if any(os.path.exists(beside / name) for name in _RUN_FILES) else None  # noqa: PTH110


def _add_tunings(report: Report, path: Path) -> None:
    if not (tunings := read_tuned_file(path).tunings):
        raise JobError(
            error("nothing-to-report", f"{str(path)!r} holds no trial yet. Run its tuning again to fetch them.")
        )
    report.tunings += tunings


def _add_trace(report: Report, path: Path, max_mb: float, timelines: int) -> None:
    trace = TraceFile(path, max_mb)
    activity, folder = activity_of(trace), _run_folder(path)
    report.ranks.append(break_down(activity, trace, str(folder) if folder else None))
    if timelines:
        report.timelines[str(path)] = timeline_of(activity, timelines)

    def warn(code: str, message: str) -> None:
        report.findings.append(warning(code, f"{str(path)!r} {message}"))

    if not activity.transfers:
        way_out = "Profile a job of several ranks; on GPUs, with ProfilerActivity.CUDA."
        warn("no-communication", f"has no NCCL, userbuffer or gloo event, so nothing could overlap. {way_out}")
    if trace.skipped:
        warn("events-skipped", f"has {trace.skipped:,} malformed events, which the figures leave out.")
    if activity.other_gpus:
        warn(
            "several-gpus",
            f"covers {activity.other_gpus + 1} GPUs; the figures are those of the one with most kernels.",
        )
