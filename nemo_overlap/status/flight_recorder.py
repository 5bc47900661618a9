"""Names the ranks that a hung job was waiting for, from the dumps of torch's flight recorder.

Most ranks of a hung job are victims: they wait for a rank that itself waits for another. The cause is where that ends.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_overlap.plan.findings import printable
from nemo_overlap.status.flight_dumps import Call, Skipped, looks_like_a_dump, read_dumps
from nemo_overlap.status.flight_waits import Evidence, Standstill, Wait

_MOST_NAMED = 8


@dataclass(frozen=True)
class Hang:
    """`ranks` are the culprits, and empty where the dumps single out none. `summary` also names unusable files."""

    ranks: tuple[int, ...]
    group: str
    collective: str
    summary: str
    skipped: tuple[Skipped, ...] = ()


def holds_dumps(folder: Path) -> bool:
    return any(map(looks_like_a_dump, _files(folder)))


def find_hang(folder: Path) -> Hang | None:
    """Returns the cause of the hang that the folder's dumps show. Returns None if there are none, or nobody waits."""
    dumps, skipped = read_dumps(_files(folder))
    if dumps:
        hang = _diagnose(Standstill(dumps))
    else:
        hang = Hang((), "", "", "No dump can be read, so no rank can be named.") if holds_dumps(folder) else None
    if hang is None:
        return None
    unused = [f"The file {file} {why}." for file, why in skipped[:_MOST_NAMED]]
    if len(skipped) > _MOST_NAMED:
        unused.append(f"In all, {len(skipped):,} files were left out.")
    summary = " ".join([hang.summary, *unused])
    return Hang(hang.ranks, printable(hang.group), printable(hang.collective), printable(summary), tuple(skipped))


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_file())
    except OSError:
        return []


def _diagnose(job: Standstill) -> Hang | None:
    hang = _mismatch(job) or _never_joined(job) or _stalled(job) or _stuck_inside(job) or _silent(job) or _circle(job)
    if hang is None:
        return None
    sentences = [hang.summary]
    if stalled := job.stalled.keys() - hang.ranks:
        sentences.append(f"Check the GPU of {_ranks(stalled)} too: it never finished a call that other ranks finished.")
    if unheard := job.without_dump - set(hang.ranks):
        sentences.append(f"There is no dump of {_ranks(unheard)}.")
    return replace(hang, summary=" ".join(sentences))


def _mismatch(job: Standstill) -> Hang | None:
    if not job.mismatches:
        return None
    call, others = min(job.mismatches, key=lambda mismatch: mismatch.call.created_ns)
    instead = " or ".join(sorted(set(others.values())))
    summary = f"The ranks took different paths: {_ranks(others)} called {instead} in place of {_named(job, call)}."
    return _hang(job, others, call, summary)


def _never_joined(job: Standstill) -> Hang | None:
    """Finds the ranks that others wait for, and that wait for nobody."""
    if job.gloo and job.without_dump:  # gloo dumps when a wait fails, so each rank with a dump was waiting
        suspects = set(job.without_dump)
    else:
        idle = {rank for rank, dump in job.dumps.items() if job.gloo or not dump.open_calls}
        suspects = (idle | job.stalled.keys() | job.without_dump) - _waiting(job.waits)
    waits = [wait for wait in job.waits if wait.evidence <= Evidence.SILENT and wait.awaited & suspects]
    return _blame(job, waits, suspects) if waits else None


def _stalled(job: Standstill) -> Hang | None:
    if not job.stalled:
        return None
    call = min(job.stalled.values(), key=lambda call: call.created_ns)
    summary = f"The GPU of {_ranks(job.stalled)} never finished {_named(job, call)}, though other members did."
    return _hang(job, job.stalled, call, summary)


def _stuck_inside(job: Standstill) -> Hang | None:
    """Finds a call that lacks no member, and yet does not end."""
    stuck = {rank for rank, dump in job.dumps.items() if dump.open_calls} - _waiting(job.waits)
    if job.gloo or not stuck:
        return None
    call = min(map(job.current, stuck), key=lambda call: call.created_ns)
    summary = f"Every member entered {_named(job, call)}, and it never ended."
    if len(stuck) == len(job.dumps):
        return _hang(job, (), call, f"{summary} The dumps single out no rank. Check the network and the GPUs.")
    return _hang(job, stuck, call, f"{summary} Check the GPUs of {_ranks(stuck)}, and the links between them.")


def _silent(job: Standstill) -> Hang | None:
    """Falls back on the ranks without a dump, when those with one explain nothing."""
    if job.gloo and job.without_dump:
        summary = f"There is no dump of {_ranks(job.without_dump)}, as after a kill or a freeze."
        unrecorded = "The others were probably in a send or a receive, which gloo does not record."
        return Hang(tuple(sorted(job.without_dump)), "", "", f"{summary} {unrecorded}")
    waits = [wait for wait in job.waits if wait.evidence is Evidence.UNKNOWN]
    return _blame(job, waits, job.without_dump) if waits else None


def _circle(job: Standstill) -> Hang | None:
    """Finds ranks that wait for each other, by dropping those that nobody waits for until none is left to drop."""
    ranks, waits = _in_circles(job.waits)
    if not ranks:
        return None
    calls = sorted((wait.call for wait in waits), key=lambda call: call.created_ns)
    places = _listed(list(dict.fromkeys(_named(job, call) for call in calls)))
    summary = f"The calls of {_ranks(ranks)} are in different orders, so they wait for each other in {places}."
    return _hang(job, ranks, calls[0], summary)


def _in_circles(waits: list[Wait]) -> tuple[set[int], list[Wait]]:
    while True:
        ranks = _waiting(waits) & {rank for wait in waits for rank in wait.awaited}
        kept = [wait for wait in waits if wait.waiting & ranks and wait.awaited & ranks]
        if len(kept) == len(waits):
            return ranks, waits
        waits = kept


def _blame(job: Standstill, waits: list[Wait], suspects: Collection[int]) -> Hang:
    """Gives for each culprit the first call that it missed. A collective tells more than a send or a receive."""
    missed: dict[Call, set[int]] = {}
    culprits: set[int] = set()
    for wait in sorted(waits, key=lambda wait: (wait.call.peer is not None, wait.call.created_ns)):
        if new := wait.awaited.intersection(suspects) - culprits:
            missed.setdefault(wait.call, set()).update(new)
            culprits |= new
    sentences = [
        f"{_ranks(ranks).capitalize()} never joined {_named(job, call)}."
        for call, ranks in list(missed.items())[:_MOST_NAMED]
    ]
    if silent := culprits & job.without_dump:
        sentences.append(f"There is no dump of {_ranks(silent)}, as after a kill, a freeze or the loss of a node.")
    if stalled := culprits & job.stalled.keys():
        sentences.append(f"The GPU of {_ranks(stalled)} had stopped: it never finished a call that others finished.")
    if idle := culprits - silent - stalled:
        sentences.append(f"Nothing held up {_ranks(idle)} in the recorded calls, so look at the code between them.")
    return _hang(job, culprits, next(iter(missed)), " ".join(sentences))


def _waiting(waits: list[Wait]) -> set[int]:
    return {rank for wait in waits for rank in wait.waiting}


def _hang(job: Standstill, ranks: Iterable[int], call: Call, summary: str) -> Hang:
    return Hang(tuple(sorted(ranks)), _label(job, call), _op(call), summary)


def _label(job: Standstill, call: Call) -> str:
    label = job.labels[call.group]
    return f"group {call.group}" if label in ("", "undefined") else label


def _op(call: Call) -> str:
    return call.op.strip("_").removesuffix("_base")


def _named(job: Standstill, call: Call) -> str:
    return f"the {_op(call)} of {_label(job, call)} ({_ranks(job.members[call.group])})"


def _ranks(ranks: Collection[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {_listed(list(map(str, sorted(ranks))))}"


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
