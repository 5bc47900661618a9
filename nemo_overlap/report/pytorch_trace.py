"""Reads a PyTorch profiler trace without building a Python object for each of its values."""

import codecs
import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from nemo_overlap.report.trace import RECORD_AGAIN, Event, Group, Trace, rank_in_name, refusal


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: Any = None


class _File(msgspec.Struct, rename={"trace_events": "traceEvents", "distributed_info": "distributedInfo"}):
    trace_events: list[msgspec.Raw]
    distributed_info: _Distributed | None = None
    host_name: str | None = None


def read_pytorch_trace(path: Path, chunks: Iterable[bytes]) -> Trace:
    content = _parse(path, _as_utf8(chunks))
    distributed = content.distributed_info or _Distributed()
    rank = rank_in_name(path) if distributed.rank is None else distributed.rank
    trace = Trace(path, iter(()), rank, distributed.world_size, content.host_name)
    trace.spans = _spans(content.trace_events, trace)
    with contextlib.suppress(msgspec.ValidationError):  # older releases list none, or in another form
        trace.groups = msgspec.convert(distributed.pg_config, list[Group])
    return trace


def _spans(events: list[msgspec.Raw], trace: Trace) -> Iterator[Event]:
    """Frees each event as it is read."""
    decode = msgspec.json.Decoder(Event, strict=False).decode
    events.reverse()
    while events:
        raw = events.pop()
        try:
            try:
                event = decode(raw)
            except (UnicodeDecodeError, msgspec.DecodeError):  # the profiler copies names byte for byte
                event = decode(bytes(raw).decode(errors="replace"))
        except msgspec.DecodeError:
            trace.skipped += 1
            continue
        if event.ph == "X":
            if 0 <= event.dur < 1e18 and abs(event.ts) < 1e19:
                yield event
            else:
                trace.skipped += 1


def _as_utf8(chunks: Iterable[bytes]) -> bytearray:
    content = bytearray()
    for chunk in chunks:  # joining them would hold the file twice
        content += chunk
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>` writes this
        return bytearray(content.decode("utf-16", errors="replace").encode())
    if content.startswith(codecs.BOM_UTF8):
        del content[: len(codecs.BOM_UTF8)]
    return content


def _parse(path: Path, content: bytearray) -> _File:
    if not content:
        raise refusal("trace-truncated", path, f"is empty. {RECORD_AGAIN}")
    no_trace = "is no trace: {}. Give what profile_steps=, export_chrome_trace() or `nsys export --type sqlite` wrote."
    if not re.match(rb"\s*[{\[]", content):
        raise refusal("not-a-trace", path, no_trace.format("it is not JSON or SQLite"))
    try:
        if re.match(rb"\s*\[", content):  # the format's short form, which holds only the events
            return _File(msgspec.json.decode(content, type=list[msgspec.Raw]))
        return msgspec.json.decode(content, type=_File, strict=False)
    except msgspec.ValidationError as problem:
        raise refusal("not-a-trace", path, no_trace.format(problem)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
        if "truncated" in str(problem):
            cause = f"is cut short: its JSON stops after {len(content):,} bytes."
            raise refusal("trace-truncated", path, f"{cause} {RECORD_AGAIN}") from None
        raise refusal("trace-damaged", path, f"cannot be parsed: {problem}. {RECORD_AGAIN}") from None
