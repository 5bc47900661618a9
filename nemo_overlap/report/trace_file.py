"""Reads a PyTorch profiler trace, plain or gzipped, without building a Python object for each of its values."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from nemo_overlap.plan.findings import JobError, error

_CHUNK_BYTES = 1024**2
_RECORD_AGAIN = "Copy it again, or record it again with profile_steps=."


class Event(msgspec.Struct, gc=False):
    """One event of a trace. Times are in microseconds."""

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


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: Any = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[msgspec.Raw]
    distributed_info: _Distributed | None = None


class TraceFile:
    def __init__(self, path: Path, max_mb: float) -> None:
        content = _parse(path, _unpack(path, max_mb))
        distributed = content.distributed_info or _Distributed()
        in_name = re.search(r"rank[-_]?(\d{1,9})", path.name)
        self.path = path
        self.rank = int(in_name[1]) if distributed.rank is None and in_name else distributed.rank
        self.world_size = distributed.world_size
        self.skipped = 0  # events that could not be read
        self._events = content.trace_events
        try:
            self.groups = msgspec.convert(distributed.pg_config, list[Group])
        except msgspec.ValidationError:  # older releases list none, or in another form
            self.groups = []

    def spans(self) -> Iterator[Event]:
        """Yields the events that have a duration. They can be read once, and are freed as they are."""
        decode = msgspec.json.Decoder(Event, strict=False).decode
        events, self._events = self._events, []
        events.reverse()
        while events:
            raw = events.pop()
            try:
                try:
                    event = decode(raw)
                except (UnicodeDecodeError, msgspec.DecodeError):  # the profiler copies names byte for byte
                    event = decode(bytes(raw).decode(errors="replace"))
            except msgspec.DecodeError:
                self.skipped += 1
                continue
            if event.ph == "X":
                if 0 <= event.dur < 1e18 and abs(event.ts) < 1e19:
                    yield event
                else:
                    self.skipped += 1


def refusal(code: str, path: Path, cause: str) -> JobError:
    return JobError(error(code, f"{str(path)!r} {cause}"))


def _unpack(path: Path, max_mb: float) -> bytearray:
    content = bytearray()
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := source.read(_CHUNK_BYTES):
                content += chunk
                if len(content) > max_mb * 1e6:
                    way_out = "Profile fewer steps, or raise --max-mb; reading takes up to three times that in memory."
                    raise refusal("trace-too-large", path, f"unpacks to over the limit of {max_mb:g} MB. {way_out}")
    except EOFError:
        raise refusal("trace-truncated", path, f"is cut short: its gzip stream has no end. {_RECORD_AGAIN}") from None
    except (gzip.BadGzipFile, zlib.error) as problem:
        raise refusal("trace-damaged", path, f"is a damaged gzip file ({problem}). {_RECORD_AGAIN}") from None
    except OSError as problem:
        raise refusal("bad-file", path, f"cannot be read: {problem.strerror}. Check the path.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>` writes this
        return bytearray(content.decode("utf-16", errors="replace").encode())
    if content.startswith(codecs.BOM_UTF8):
        del content[: len(codecs.BOM_UTF8)]
    return content


def _parse(path: Path, content: bytearray) -> _File:
    if not content:
        raise refusal("trace-truncated", path, f"is empty. {_RECORD_AGAIN}")
    no_trace = "is no PyTorch profiler trace: {}. Give what profile_steps= or export_chrome_trace() wrote."
    if not re.match(rb"\s*[{\[]", content):
        raise refusal("not-a-trace", path, no_trace.format("it is not JSON"))
    try:
        if re.match(rb"\s*\[", content):  # the format's short form, which holds only the events
            return _File(msgspec.json.decode(content, type=list[msgspec.Raw]))
        return msgspec.json.decode(content, type=_File, strict=False)
    except msgspec.ValidationError as problem:
        raise refusal("not-a-trace", path, no_trace.format(problem)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
        if "truncated" in str(problem):
            cause = f"is cut short: its JSON stops after {len(content):,} bytes."
            raise refusal("trace-truncated", path, f"{cause} {_RECORD_AGAIN}") from None
        raise refusal("trace-damaged", path, f"cannot be parsed: {problem}. {_RECORD_AGAIN}") from None
