"""Reads the SQLite export of an Nsight Systems report, as one trace for each GPU."""

import contextlib
import shlex
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import JobError
from nemo_overlap.report.trace import Event, Trace, rank_in_name, refusal

SQLITE_MAGIC = b"SQLite format 3\0"
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_PEER_TO_PEER = 10  # in ENUM_CUDA_MEMCPY_OPER
_THREAD_BITS = 24  # the low bits of a globalTid; the rest is its process's globalPid

_Gpu = tuple[int, int]  # a process's globalPid, and its device


def needs_export(report: Path) -> JobError:
    command = shlex.join(["nsys", "export", "--type", "sqlite", "--output", str(export_of(report)), str(report)])
    cause = "is a report in the format that only Nsight Systems reads."
    return refusal("trace-needs-export", report, f"{cause} Export it, and give the result: {command}")


def export_of(report: Path) -> Path:
    return report.with_suffix(".sqlite")


def read_nsight_export(path: Path, chunks: Iterable[bytes]) -> list[Trace]:
    """SQLite reads only files, so it gets a copy: the export may be gzipped, or in a folder that we cannot lock."""
    try:
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(chunks)
            copy.flush()
            with contextlib.closing(sqlite3.connect(copy.name)) as database:
                database.text_factory = lambda raw: raw.decode(errors="replace")
                return _Export(path, database).traces()
    except (sqlite3.Error, TypeError) as problem:  # SQLite lets any column hold text
        raise refusal("trace-damaged", path, f"cannot be read ({problem}). Export or copy it again.") from None
    except OSError as problem:
        cause = f"cannot be unpacked into {tempfile.gettempdir()}: {problem.strerror}. Set TMPDIR to another folder."
        raise refusal("bad-file", path, cause) from None


class _Export:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        self._tables = {name for [name] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def traces(self) -> list[Trace]:
        if "StringIds" not in self._tables:
            cause = "is an SQLite database, but no export of Nsight Systems. Give what `nsys export` wrote."
            raise refusal("not-a-trace", self._path, cause)
        names = dict(self._rows("StringIds", "id, value"))
        events: defaultdict[_Gpu, list[Event]] = defaultdict(list)
        for process, device, start, end, name in self._activities(_KERNELS, "demangledName"):
            events[process, device].append(_event("kernel", str(names.get(name, "")), start, end))
        if not events:
            raise refusal("not-a-trace", self._path, "holds no CUDA kernel. Record it with `nsys profile -t cuda`.")
        for process, device, start, end, kind in self._activities("CUPTI_ACTIVITY_KIND_MEMCPY", "copyKind"):
            if kind == _PEER_TO_PEER and (process, device) in events:
                events[process, device].append(_event("gpu_memcpy", "Memcpy PtoP", start, end))
        graphs = Counter(self._rows("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", "globalPid, deviceId"))
        steps, node = self._steps(names), dict(self._rows("TARGET_INFO_SYSTEM_ENV", "name, value")).get("Hostname")
        return [
            Trace(
                self._path,
                iter([*events[process, device], *steps[process]]),
                rank=self._rank(process) if len(events) == 1 else None,
                node=str(node) if node else None,
                gpu=device,
                graph_launches=graphs[process, device],
            )
            for process, device in sorted(events, key=lambda gpu: gpu[::-1])
        ]

    def _rows(self, table: str, columns: str, where: str = "1") -> Iterable[Any]:
        """An export has only the tables that it has rows for."""
        return self._database.execute(f"SELECT {columns} FROM {table} WHERE {where}") if table in self._tables else ()

    def _activities(self, table: str, column: str) -> Iterable[Any]:
        return self._rows(table, f'IFNULL(globalPid, 0), deviceId, start, "end", {column}', '"end" >= start')

    def _steps(self, names: dict[int, str]) -> defaultdict[int, list[Event]]:
        """Finds the ranges that `profile_steps` and PyTorch's profiler mark, for each process."""
        steps = defaultdict(list)
        ranges = self._rows("NVTX_EVENTS", 'globalTid, start, "end", text, textId', '"end" >= start AND globalTid')
        for thread, start, end, text, text_id in ranges:
            if (name := str(text or names.get(text_id))).startswith("ProfilerStep#"):
                steps[thread >> _THREAD_BITS << _THREAD_BITS].append(_event("user_annotation", name, start, end))
        return steps

    def _rank(self, process: int) -> int | None:
        """The variables are those of the process that nsys started. If that is a launcher, they name no rank."""
        if (process,) in self._rows("ProcessStreams", "globalPid"):
            captured = self._rows("META_DATA_CAPTURE", "value", "name = 'PROCESS_0:ENVIRONMENT_VARIABLE'")
            variables = {name: value.strip('"') for name, _, value in (str(each).partition("=") for [each] in captured)}
            if (rank := variables.get("RANK") or variables.get("SLURM_PROCID", "")).isdecimal():
                return int(rank)
        return rank_in_name(self._path)


def _event(category: str, name: str, start_ns: int, end_ns: int) -> Event:
    return Event("X", category, name, start_ns / 1e3, (end_ns - start_ns) / 1e3)
