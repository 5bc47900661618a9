"""Finds the files that a report is made of, and opens those that are traces."""

import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.report import nsight
from nemo_overlap.report.advice import failure_in
from nemo_overlap.report.pytorch_trace import read_pytorch_trace
from nemo_overlap.report.trace import Trace, unpacked
from nemo_overlap.run_files import DUMPS_FOLDER, OUTCOME_FILE, RECORD_FILE, STATUS_FOLDER

SUFFIXES = (".json", ".json.gz", ".sqlite", ".sqlite.gz", *nsight.REPORT_SUFFIXES)
_RUN_FILES = (RECORD_FILE, OUTCOME_FILE)
_NO_TRACES_IN = ("checkpoints", "wandb", STATUS_FOLDER, DUMPS_FOLDER)  # they hold other JSON


def find_files(paths: Iterable[str | Path], findings: list[Finding]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (pathlib's raises where access is denied)
        found = _files_under(path, findings) if is_folder else [path]
        if not found:
            message = f"{str(path)!r} holds no .json or .sqlite file, plain or gzipped. Name a run's folder or traces."
            failure = failure_in(path)
            findings.append(error("nothing-to-report", failure.message if failure else message))
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return [file for file in files.values() if not _is_exported(file, files)]


def _files_under(top: Path, findings: list[Finding]) -> list[Path]:
    def unreadable(problem: OSError) -> None:
        findings.append(error("bad-file", f"{problem.filename!r} cannot be read: {problem.strerror}. Check the path."))

    found = []
    for folder, folders, names in os.walk(top, onerror=unreadable):
        folders[:] = sorted(name for name in folders if name not in _NO_TRACES_IN and not name.startswith("."))
        if RECORD_FILE in names:  # at each start, NeMo moves the last outcome there; that is no other run
            folders[:] = [name for name in folders if not re.fullmatch(r"run_\d+", name)]
        wanted = [name for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]
        found += [Path(folder, name) for name in sorted(wanted)]
    return found


def _is_exported(file: Path, files: dict[str, Path]) -> bool:
    if file.suffix.lower() not in nsight.REPORT_SUFFIXES:
        return False
    return any(os.path.realpath(f"{nsight.export_of(file)}{packed}") in files for packed in ("", ".gz"))


def run_folder_of(file: Path) -> Path | None:
    beside = file.parent.parent if file.parent.name == "traces" else file.parent
    return beside if any(os.path.exists(beside / name) for name in _RUN_FILES) else None  # noqa: PTH110


def is_run_file(file: Path) -> bool:
    return file.name in _RUN_FILES and run_folder_of(file) is not None


def read_traces(path: Path, max_mb: float) -> list[Trace]:
    chunks = unpacked(path, max_mb)
    first = next(chunks, b"")
    if first.startswith(nsight.SQLITE_MAGIC):
        return nsight.read_nsight_export(path, chain([first], chunks))
    return [read_pytorch_trace(path, chain([first], chunks))]
