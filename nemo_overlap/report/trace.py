"""What one rank's trace is, whichever profiler recorded it."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from nemo_overlap.plan.findings import JobError, error

RECORD_AGAIN = "Copy it again, or record it again with profile_steps=."
_CHUNK_BYTES = 1024**2


class Event(msgspec.Struct, gc=False):
    """One event, in the terms of PyTorch's profiler. Times are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    pid: int | str = 0
    tid: int | str = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class Group(msgspec.Struct):
    pg_desc: str = ""
    pg_size: int = 1
    ranks: list[int] = []


@dataclass
class Trace:
    path: Path
    spans: Iterator[Event]  # the events that have a duration; they can be read once
    rank: int | None = None
    world_size: int | None = None
    node: str | None = None
    gpu: int | None = None  # only where a file has a trace for each GPU
    groups: list[Group] = field(default_factory=list)
    skipped: int = 0  # events that could not be read, counted as `spans` is read
    graph_launches: int = 0  # CUDA graphs whose kernels were not recorded


def refusal(code: str, path: Path, cause: str) -> JobError:
    return JobError(error(code, f"{str(path)!r} {cause}"))


def rank_in_name(path: Path) -> int | None:
    found = re.search(r"rank[-_]?(\d{1,9})", path.name)
    return int(found[1]) if found else None


def unpacked(path: Path, max_mb: float) -> Iterator[bytes]:
    """Yields the content of a file, plain or gzipped, a piece at a time."""
    size = 0
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := source.read(_CHUNK_BYTES):
                size += len(chunk)
                if size > max_mb * 1e6:
                    way_out = "Profile fewer steps, or raise --max-mb; reading takes up to three times that in memory."
                    raise refusal("trace-too-large", path, f"unpacks to over the limit of {max_mb:g} MB. {way_out}")
                yield chunk
    except EOFError:
        raise refusal("trace-truncated", path, f"is cut short: its gzip stream has no end. {RECORD_AGAIN}") from None
    except (gzip.BadGzipFile, zlib.error) as problem:
        raise refusal("trace-damaged", path, f"is a damaged gzip file ({problem}). {RECORD_AGAIN}") from None
    except OSError as problem:
        raise refusal("bad-file", path, f"cannot be read: {problem.strerror}. Check the path.") from None
