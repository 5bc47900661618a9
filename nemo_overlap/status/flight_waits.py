"""Works out from the flight recorder's dumps who waits for whom."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from nemo_overlap.status.flight_dumps import Call, Dump

_ROOTED = ("broadcast", "reduce", "gather", "scatter")  # one member may finish these before another has begun


class Evidence(IntEnum):
    """What is known of the ranks that a call waits for, from the surest down."""

    ABSENT = 0  # their dumps show that they never entered it
    SILENT = 1  # they left no dump, and nothing else holds the call up
    BEHIND = 2  # they have queued it, behind an earlier call that has not ended
    UNKNOWN = 3  # they left no dump, but something else may hold the call up


class Wait(NamedTuple):
    call: Call
    waiting: frozenset[int]
    awaited: frozenset[int]
    evidence: Evidence


class Mismatch(NamedTuple):
    """Members of a group gave one place in its order to different collectives."""

    call: Call  # what most of them called
    others: dict[int, str]


class Standstill:
    """A job at the moment of its dumps."""

    def __init__(self, dumps: dict[int, Dump]) -> None:
        self.dumps = dumps
        self.gloo = any(dump.gloo for dump in dumps.values())
        self.labels = {name: label for dump in dumps.values() for name, label in dump.labels.items()}
        self.members = _members(dumps)
        self.without_dump = frozenset().union(*self.members.values()) - dumps.keys()
        self.waits: list[Wait] = []
        self.mismatches: list[Mismatch] = []
        self.stalled: dict[int, Call] = {}  # ranks that never finished a collective which another member did finish

        collectives: dict[str, dict[int, dict[int, Call]]] = defaultdict(lambda: defaultdict(dict))
        for rank, dump in dumps.items():
            for call in dump.open_calls:
                if call.peer is None:
                    collectives[call.group][call.number][rank] = call
        for group, by_number in collectives.items():
            self._follow_collectives(group, by_number)
        # What a stalled rank shows as open may have ended, so only a member's absence proves that it waits.
        self.waits = [
            wait for wait in self.waits if wait.evidence is Evidence.ABSENT or not wait.waiting <= self.stalled.keys()
        ]
        self.waits += self._follow_transfers()

    def current(self, rank: int) -> Call:
        """Returns the call that a rank is in. A GPU works through a queue, while gloo's caller waits in its last."""
        return self.dumps[rank].open_calls[-1 if self.gloo else 0]

    def _follow_collectives(self, group: str, by_number: dict[int, dict[int, Call]]) -> None:
        reached = self._reached(group, max(by_number))
        silent = self.without_dump.intersection(self.members[group])
        for number, calls in sorted(by_number.items()):
            call = min(calls.values(), key=lambda call: call.created_ns)
            self._compare(calls)
            waiting = frozenset(calls)
            inside = frozenset(rank for rank in calls if self.current(rank) == calls[rank])
            absent = frozenset(rank for rank, last in reached.items() if last < number)
            finished_by_some = len(waiting) + len(absent) < len(reached)
            if absent:
                self.waits.append(Wait(call, waiting, absent, Evidence.ABSENT))
            elif finished_by_some:
                if not self.gloo and call.op not in _ROOTED:
                    self.stalled = calls | self.stalled
            else:
                behind = waiting - inside
                if inside and behind and not self.gloo:
                    self.waits.append(Wait(call, inside, behind, Evidence.BEHIND))
                if silent:
                    self.waits.append(Wait(call, waiting, silent, Evidence.UNKNOWN if behind else Evidence.SILENT))

    def _reached(self, group: str, highest: int) -> dict[int, int]:
        """Returns the number of the last collective that each member entered, as far as its dump tells."""
        reached = {}
        for rank in self.dumps.keys() & self.members[group]:
            dump = self.dumps[rank]
            if group in dump.entered:
                reached[rank] = dump.entered[group]
            elif not self.gloo:
                counted = dump.counted.get(group, 0)
                reached[rank] = counted if counted <= highest else 0  # then it counts sends and receives
            elif dump.whole:  # otherwise the call may have ended long ago, and have left this rank's buffer
                reached[rank] = 0
        return reached

    def _compare(self, calls: dict[int, Call]) -> None:
        [(usual, _)] = Counter(call.op for _, call in sorted(calls.items())).most_common(1)
        if others := {rank: call.op for rank, call in calls.items() if call.op != usual}:
            self.mismatches.append(Mismatch(next(call for call in calls.values() if call.op == usual), others))

    def _follow_transfers(self) -> Iterator[Wait]:
        """Pairs sends with receives. Their numbers differ between the two sides, so only the open ones are counted."""
        posted: dict[tuple[str, int, int, str], list[Call]] = defaultdict(list)
        for rank, dump in self.dumps.items():
            for call in dump.open_calls:
                if call.peer is not None and call.peer < len(self.members[call.group]):
                    posted[call.group, rank, self.members[call.group][call.peer], call.op].append(call)
        for (group, rank, peer, op), calls in posted.items():
            if rank in self.stalled:
                continue
            answers = posted.get((group, peer, rank, "recv" if op == "send" else "send"), [])
            call, inside = calls[0], self.current(rank) == calls[0]
            if peer in self.without_dump:
                evidence = Evidence.SILENT if inside else Evidence.UNKNOWN
            elif len(answers) < len(calls):
                call, evidence = calls[len(answers)], Evidence.ABSENT
            elif inside and (peer in self.stalled or self.current(peer) != answers[0]):
                evidence = Evidence.BEHIND
            else:
                continue
            yield Wait(call, frozenset({rank}), frozenset({peer}), evidence)


def _members(dumps: dict[int, Dump]) -> dict[str, tuple[int, ...]]:
    """Returns each group's ranks. Where no dump lists them, as on gloo, they are the ranks that have used it."""
    listed = {name: ranks for dump in dumps.values() for name, ranks in dump.members.items() if ranks}
    users = defaultdict(list)
    for rank, dump in sorted(dumps.items()):
        for name in dump.entered:
            users[name].append(rank)
    world = range(1 + max([*dumps, *map(max, listed.values())]))
    return {name: tuple(ranks) for name, ranks in users.items()} | {"0": tuple(world)} | listed
