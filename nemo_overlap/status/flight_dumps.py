"""Reads the dumps of torch's flight recorder, and keeps of each only where its rank stood."""

import functools
import gc
import json
import multiprocessing
import os
import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_RANK = re.compile(r"(\d{1,7})(?:\.pkl|\.pickle)?$", re.ASCII)  # torch appends the rank to a prefix
_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)", re.ASCII)
_PICKLE_STARTS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))
_FILES_A_TASK = 64
_MOST_PROCESSES = 16  # a login node is shared
_SHORTEST_RESTART_S = 60


class Call(NamedTuple):
    group: str  # torch's name for it, which is the same on every member
    number: int  # counts the group's collectives, and so is the same on every member too
    op: str
    peer: int | None  # of a send or a receive, as a place in the group
    created_ns: int


class Dump(NamedTuple):
    rank: int
    file: str
    labels: dict[str, str]  # of each group, such as TENSOR_MODEL_PARALLEL_GROUP
    members: dict[str, tuple[int, ...]]
    entered: dict[str, int]  # the number of the last collective, for each group that has an entry
    counted: dict[str, int]  # torch's own counters, which outlast the entries but may count sends instead
    open_calls: tuple[Call, ...]  # oldest first. gloo does not say which calls ended, so it gives each group's last
    gloo: bool
    whole: bool  # it holds every call since the rank started
    last_ns: int | None
    timeout_s: float


class Skipped(NamedTuple):
    file: str
    why: str


class _PlainUnpickler(pickle.Unpickler):
    """Builds only plain containers. Without a global, a pickle has nothing that it could call."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _AsksForCode


class _AsksForCode(pickle.UnpicklingError):
    pass


def looks_like_a_dump(path: Path) -> bool:
    try:
        if not _RANK.search(path.name) or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(2) in _PICKLE_STARTS
    except OSError:
        return False


def read_dumps(paths: list[Path]) -> tuple[dict[int, Dump], list[Skipped]]:
    """Returns each rank's dump of the latest hang, and the files that are something else."""
    results = _read_all(paths)
    skipped = [result for result in results if isinstance(result, Skipped)]
    newest_first = sorted((r for r in results if isinstance(r, Dump)), key=lambda dump: -(dump.last_ns or 0))
    dumps: dict[int, Dump] = {}
    for dump in newest_first:
        # A frozen rank leaves its file of an earlier hang in place. That one ended a whole timeout before this began.
        age_s = ((newest_first[0].last_ns or 0) - dump.last_ns) / 1e9 if dump.last_ns else 0
        if age_s > dump.timeout_s + _SHORTEST_RESTART_S:
            skipped.append(Skipped(dump.file, "is from an earlier job"))
        elif dumps.setdefault(dump.rank, dump) is not dump:
            skipped.append(Skipped(dump.file, f"is a second dump of rank {dump.rank}"))
    return dumps, skipped


def _read_all(paths: list[Path]) -> list[Dump | Skipped]:
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(paths) // _FILES_A_TASK)
    if processes < 2:
        return list(map(_read, paths))
    # Nearly all the time goes to unpickling, which holds the GIL, and whose many containers keep the collector busy.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), initializer=gc.disable) as pool:
        return list(pool.map(_read, paths, chunksize=_FILES_A_TASK))


def _read(path: Path) -> Dump | Skipped:
    if not (rank := _RANK.search(path.name)):
        return Skipped(path.name, "has no rank at the end of its name")
    try:
        with path.open("rb", buffering=2**18) as file:
            if not (start := file.read(2)):
                return Skipped(path.name, "is empty")
            if start not in _PICKLE_STARTS:
                return Skipped(path.name, "is not a dump")
            file.seek(0)
            content = _PlainUnpickler(file).load()
    except OSError as problem:
        return Skipped(path.name, f"cannot be read ({problem.strerror})")
    except _AsksForCode:
        return Skipped(path.name, "asks to run code, which no dump does")
    except Exception:  # pickle documents no limit to what damaged data may raise
        return Skipped(path.name, "is cut off or damaged")
    try:
        return _condense(int(rank[1]), path.name, content)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return Skipped(path.name, "is not a dump")


def _condense(rank: int, file: str, content: Any) -> Dump:
    config = content["pg_config"]
    entries = content.get("entries", [])  # torch leaves the key out when it is asked for no collectives
    labels = {str(name): str(group["desc"]) for name, group in config.items()}
    gloo = bool(entries) and entries[-1]["profiling_name"].startswith("gloo:")
    entered: dict[str, int] = {}
    open_calls: list[Call] = []
    settled = set()  # the groups whose earlier calls have all ended
    for entry in reversed(entries):
        group, label = entry["process_group"]
        if group in settled:
            continue
        if group not in entered:
            entered[str(group)], labels[str(group)] = int(entry["collective_seq_id"]), str(label)
        # A batch of sends and receives is recorded one by one, and then as a whole. Only the whole is seen to end.
        batch = entry["profiling_name"].endswith(":coalesced")
        ended = entry["state"] == "completed"
        if not ended and not (batch and entry["is_p2p"]):
            open_calls.append(_call(entry))
        if gloo or (ended and (batch or not entry["is_p2p"])):
            settled.add(group)
    return Dump(
        rank,
        file,
        labels,
        {str(name): _members(group["ranks"]) for name, group in config.items()},
        entered,
        _counters(config, content.get("pg_status", {})),
        tuple(reversed(open_calls)),
        gloo,
        whole=bool(entries) and entries[0].get("record_id") == 0,
        last_ns=int(entries[-1]["time_created_ns"]) if entries else None,
        timeout_s=entries[-1].get("timeout_ms", 0) / 1000 if entries else 0,
    )


def _call(entry: Any) -> Call:
    op = str(entry["profiling_name"].partition(":")[2])
    transfer = _PEER.match(op)
    op, peer = (transfer[1], int(transfer[2])) if transfer else (op, None)
    return Call(
        str(entry["process_group"][0]), int(entry["collective_seq_id"]), op, peer, int(entry["time_created_ns"])
    )


@functools.lru_cache(maxsize=64)  # every rank lists the whole world, several times
def _members(listed: str) -> tuple[int, ...]:
    return tuple(map(int, json.loads(listed)))


def _counters(config: Any, status: Any) -> dict[str, int]:
    """Returns the counters by group. A rank numbers them in its own way, but in the order of the groups' names."""
    if len(config) != len(status) or not all(str(name).isdecimal() for name in config):
        return {}
    pairs = zip(sorted(config, key=int), sorted(status, key=int), strict=True)
    return {str(name): int(status[own]["last_enqueued_collective"]) for name, own in pairs}
