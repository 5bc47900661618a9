"""`nemo-overlap rehearse`. The job runs as users start it, and only our own lines of its output reach the screen."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from nemo_overlap.bridge.job import MODULE, describe_for_bridge
from nemo_overlap.command_line import read_env, read_keys, read_recipe, typed_pairs
from nemo_overlap.plan.findings import JobError, error, print_findings
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import key_name
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.versions import has_only_bridge

_DEFAULT_LOG = "rehearsal.log"
_NEMO = "from nemo_run.__main__ import app; app()"  # the `nemo` command, which need not be on the PATH
_LINES_AFTER_A_FAILURE = 15
_SHOWN_OF_A_LINE = 240
_RANK_PREFIX = re.compile(r"^\S+/\d+ ")  # NeMo-Run's
_OUR_LINE = re.compile(
    r"^(step \d+/\d+ |error \[|Rehearsal (finished|stopped)|Needs a GPU).*"
    r"|(?<=nemo-overlap: )(warning \[|note \[|error \[|The run has|Interrupted|throughput).*"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default=_DEFAULT_LOG, metavar="FILE", help=f"for all output (default: {_DEFAULT_LOG})")


def rehearse(arguments: argparse.Namespace) -> int:
    """Train a small model of the recipe on CPU ranks, with the real libraries. Takes about a minute."""
    recipe, keys, on_bridge = read_recipe(arguments), read_keys(arguments), arguments.bridge or has_only_bridge()
    if keys.get(Job.rehearsal) is False:
        raise JobError(error("bad-value", "rehearse=False is no rehearsal. Drop it."))
    job, request = (describe_for_bridge if on_bridge else describe)(recipe, keys.pin(Job.rehearsal, True))
    if not (plan := resolve_before_launch(job, request)).ok:
        print_findings(plan.findings)
        return 1
    env = read_env(arguments)
    words = [f"{key_name(key)}={value}" for key, value in typed_pairs(arguments) if key.upper() not in env]
    words += [] if Job.rehearsal in keys else [f"{Job.rehearsal.name}=True"]
    nemo = ["-c", _NEMO, "llm", "pretrain", "-y", "--factory"]
    command = [sys.executable, *(["-m", MODULE] if on_bridge else nemo), recipe.name, *words]
    with _opened(Path(arguments.log)) as log:
        print(f"Rehearsing {plan.title}\nThe libraries are loading. Their output goes to {log.name}.", flush=True)
        if status := _run(command, env, log):
            print(
                f"The rehearsal did not finish (status {status}). Its whole output is in {log.name}.", file=sys.stderr
            )
    return int(bool(status))


def _opened(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8", buffering=1)
    except OSError as problem:
        raise JobError(error("bad-file", f"Cannot write {str(path)!r}: {problem.strerror}. Check --log.")) from None


def _run(command: list[str], env: dict[str, str], log: TextIO) -> int:
    last: deque[str] = deque(maxlen=_LINES_AFTER_A_FAILURE)

    def logged(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            log.write(line)
            if text := _RANK_PREFIX.sub("", line).rstrip():
                last.append(text[:_SHOWN_OF_A_LINE])
                yield text

    env = os.environ | env | {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1", "COLUMNS": "1000"}  # or rich wraps our lines
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, errors="replace") as job:
        assert job.stdout
        # Ctrl-C reaches the job too, and its last words are worth the wait.
        usual, is_explained = signal.signal(signal.SIGINT, signal.SIG_IGN), False
        try:
            for line in _ours(logged(job.stdout)):
                print(line, flush=True)
                is_explained = is_explained or line.startswith(("error [", "Interrupted"))
        finally:
            signal.signal(signal.SIGINT, usual)
    if job.returncode and not is_explained:
        print(*last, sep="\n", file=sys.stderr)
    return job.returncode


def _ours(lines: Iterable[str]) -> Iterator[str]:
    """Yields each once, since the submission and several ranks may give the same warning."""
    seen: set[str] = set()
    own: str | None = None
    for line in lines:
        goes_on = own and line.startswith("  ")
        found = _OUR_LINE.search(line)
        own = line if goes_on else found[0] if found else None
        if own and own not in seen:
            seen.add(own)
            yield own
