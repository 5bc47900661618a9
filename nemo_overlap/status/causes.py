"""Finds the rank that an attempt's failure began with.

Once one rank fails, the others fail in their collectives, or the launcher kills them. Those are never blamed.
"""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nemo_overlap.node import failure_kinds as kinds
from nemo_overlap.node.attempts import Attempt, Cause, Failure, LateNodes, Places, Progress
from nemo_overlap.node.stored_json import load
from nemo_overlap.status.flight_recorder import Hang, find_hang
from nemo_overlap.status.launcher_log import HOST_MEMORY, Exit, what_was_said

_MOST_NAMED = 8
_EXCLUDE = "If the same node fails again, leave it out with the executor's exclude."
_LEAVE_OUT = "Leave that node out with the executor's exclude, and tell the cluster's administrators."
_AFTER_A_HANG = f"Look for that rank's last lines in the log, and check its node's GPUs and network. {_EXCLUDE}"
_CHECK_THE_NETWORK = "Check the network between the nodes, and their GPUs."
_AFTER_A_CRASH = f"That rank's last lines in the log, or the node's system log (dmesg), may say why. {_EXCLUDE}"
_AFTER_AN_ABORT = (
    "Look for an Xid error in the node's system log (dmesg). An ECC or NVLink error is the hardware's, and an illegal "
    f"memory access may be the code's. {_EXCLUDE}"
)
_AFTER_A_KILL = f"The node's system log (dmesg) may say why; a lack of host memory is the usual cause. {_EXCLUDE}"
_AFTER_AN_EXCEPTION = "Read the traceback, and mend what it names. After a CUDA error, suspect the node too."
_MORE_GPU_MEMORY = (
    "Add nodes, or set spare_memory_gib above what the plan left unused, which `nemo-overlap explain` shows. Try the "
    "change with `nemo-overlap preflight`. If only one node ran out, look for another process on its GPUs."
)
_MORE_HOST_MEMORY = "It was the host's memory. Ask for all of it with the executor's mem=\"0\", or add nodes."
_AFTER_A_NAN = (
    "If a rerun passes that step, suspect the GPU. If it fails there again, the cause is the data or the rate: "
    "lower lr, and go back with resume_step to a checkpoint from before the loss began to rise."
)
_READ_THE_LOG = "Read the end of the log. On Slurm, `sacct -j JOB` says how the job ended."


class Inquest:
    """The evidence of one attempt. `log` is the text of its logs, as far as they can be read."""

    def __init__(self, attempt: Attempt, progress: Progress, log: str) -> None:
        self._attempt, self._progress = attempt, progress
        self._notes = attempt.failures()
        self._places = Places()
        with contextlib.suppress(ValueError):  # a cause without its node is still a cause
            self._places = attempt.places()
        self._said = what_was_said(log, len(self._places.nodes) if self._places.are_slurm_tasks else 0)
        # A rank that the watchdog ends leaves its note in the log. After a timeout, the dumps say more than those.
        self._aborts = [abort for abort in self._said.aborts if abort.kind != kinds.TIMED_OUT]
        self._noted = {note.rank for note in self._notes} | {abort.rank for abort in self._aborts}

    @property
    def has_ended(self) -> bool:
        return bool(self._notes or self._said.is_over)

    def verdict(self) -> Cause | str:
        """Returns the cause of the failure, or what stopped an attempt that did not fail."""
        if self._progress.ending:
            return self._own_fault() or nan_in_loss(self._progress) or self._progress.ending
        exits = self._unexplained_exits()
        cause = (
            self._first_exit([each for each in exits if each.ranks and each.is_from_outside])
            or self._own_fault()
            or self._lost_nodes()
            or self._own_abort()
            or self._hang()
            or self._first_exit(exits)
        )
        return cause or nan_in_loss(self._progress) or self._stopped_by() or self._silent_ranks() or self._unknown()

    def _unexplained_exits(self) -> list[Exit]:
        """Returns the exits of ranks that left no note. Once Slurm has ended the job, all are its doing."""
        exits = () if self._said.job_ended and not self._said.requeued_for_an_exit else self._said.first_exits
        of_ranks = [each for each in exits if each.ranks]
        silent = (each._replace(ranks=[rank for rank in each.ranks if rank not in self._noted]) for each in of_ranks)
        # A task of srun that is a launcher exits with an error whenever any rank does.
        launchers = [each for each in exits if not each.ranks and (each.is_from_outside or not self._noted)]
        return [each for each in silent if each.ranks] + launchers

    def _first_exit(self, exits: list[Exit]) -> Cause | None:
        if not exits:
            return None
        ended = exits[0]
        who, nodes = self._who(ended.ranks, ended.node)
        was = "were" if len(ended.ranks) > 1 else "was"
        if ended.how == HOST_MEMORY:
            cause = Cause(kinds.OUT_OF_MEMORY, f"{who} {was} killed for lack of memory.", _MORE_HOST_MEMORY)
        elif not ended.how.startswith("Exited"):
            advice = _AFTER_A_KILL if ended.how == "Killed" else _AFTER_A_CRASH
            cause = Cause("kill", f"{who} {was} ended by a signal ({ended.how}).", advice)
        else:
            said = f" The log's first error is {self._said.exception}" if self._said.exception else ""
            cause = Cause(kinds.EXCEPTION, f"{who} {ended.how.lower()}.{said}", _AFTER_AN_EXCEPTION)
        return self._placed(cause, ended.ranks, nodes)

    def _own_fault(self) -> Cause | None:
        faults = [note for note in self._notes if note.kind in kinds.OWN_FAULTS]
        if not faults:
            return None
        first, failure = faults[0], Failure("its note cannot be read")
        with contextlib.suppress(ValueError):
            failure = load(first.path, Failure) or failure
        more_memory = _MORE_GPU_MEMORY if re.search("cuda|cublas|nccl", failure.message, re.I) else _MORE_HOST_MEMORY
        what, advice = {
            kinds.EXCEPTION: ("raised an exception", _AFTER_AN_EXCEPTION),
            kinds.NAN: ("found a NaN or an infinity", _AFTER_A_NAN),
            kinds.OUT_OF_MEMORY: ("ran out of memory", more_memory),
        }[first.kind]
        who, nodes = self._who([first.rank])
        others = sorted({note.rank for note in faults if note.kind == first.kind} - {first.rank})
        also = f" So did {_named('rank', others)}, later." if others else ""
        summary = f"{who} {what}: {failure.message.rstrip('.')}.{also}"
        cause = Cause(first.kind, summary, advice, step=failure.step, evidence=self._relative(first.path))
        return self._placed(cause, [first.rank], nodes)

    def _own_abort(self) -> Cause | None:
        first = next((abort for abort in self._aborts if abort.kind in kinds.OWN_FAULTS), None)
        if first is None:
            return None
        who, nodes = self._who([first.rank])
        summary = f"{who} was ended by NCCL's watchdog: {first.message.rstrip('.')}."
        advice = _MORE_GPU_MEMORY if first.kind == kinds.OUT_OF_MEMORY else _AFTER_AN_ABORT
        return self._placed(Cause(first.kind, summary, advice), [first.rank], nodes)

    def _lost_nodes(self) -> Cause | None:
        nodes = list(self._said.lost_nodes)
        if not nodes and self._said.job_ended != "node failure":
            return None
        if not nodes:
            return Cause("node_failure", "Slurm ended the job because a node failed.", _READ_THE_LOG)
        ranks = [rank for rank, node in enumerate(self._places.nodes) if node in nodes]
        held = f", with {_named('rank', ranks)}" if ranks else ""
        return Cause("node_failure", f"Slurm lost {_named('node', nodes)}{held}.", _LEAVE_OUT, ranks, nodes)

    def _hang(self) -> Cause | None:
        timed_out = self._said.timed_out or any(note.kind == kinds.TIMED_OUT for note in self._notes)
        # NCCL dumps when a collective times out, and leaves no note. gloo dumps on every exception.
        if not timed_out and (self._notes or not self._dumped):
            return None
        cause = hang_cause(self._dumped) if self._dumped else None
        if cause is None or not cause.ranks:
            silent = self._silent()
            blamed = f"Of all ranks, only {_named('rank', silent)} did not wait for it." if silent else None
            summary = blamed or (cause.summary if cause else "No dump shows for which rank it waited.")
            cause = replace(cause or Cause("hang", "", ""), ranks=silent)
            cause.advice = _AFTER_A_HANG if silent else _CHECK_THE_NETWORK
            cause.summary = f"A collective timed out. {summary}"
        if self._dumped:
            cause.evidence = self._relative(self._attempt.dumps)
        who, nodes = self._who(cause.ranks)
        lead = f"{who} held up the others. " if cause.ranks else ""
        return replace(cause, summary=lead + cause.summary, nodes=nodes)

    def _stopped_by(self) -> str | None:
        if ended := self._said.job_ended:
            return ended
        return "a signal" if self._notes and self._notes[0].kind == kinds.INTERRUPTED else None

    def _silent_ranks(self) -> Cause | None:
        if not (silent := self._silent()):
            return None
        who, nodes = self._who(silent)
        summary = f"{who} ended without a word, as after a kill, and the others lost their connection."
        return self._placed(Cause("kill", summary, _AFTER_A_KILL), silent, nodes)

    def _silent(self) -> list[int]:
        """Returns the ranks without a note, unless they are most: then the launcher has killed victims too."""
        silent = [rank for rank in range(len(self._places.nodes)) if rank not in self._noted]
        return silent if len(silent) <= len(self._noted) else []

    def _unknown(self) -> Cause:
        if self._notes:
            summary = "Ranks lost their connection to another, and nothing shows which one ended first."
            return Cause("unknown", summary, _READ_THE_LOG, evidence=self._relative(self._notes[0].path))
        if self._aborts:
            who, _ = self._who([self._aborts[0].rank])
            summary = f"{who} was the first to lose its connection to another rank, and nothing shows to which."
            return Cause("unknown", summary, f"NCCL's own lines in the log may name the peer. {_CHECK_THE_NETWORK}")
        if self._said.exception:
            return Cause(kinds.EXCEPTION, f"The log's first error is {self._said.exception}", _AFTER_AN_EXCEPTION)
        summary = "The job ended without a word, as when all its ranks are killed or its first node is lost."
        return Cause("unknown", summary, _READ_THE_LOG)

    @cached_property
    def _dumped(self) -> Hang | None:
        return find_hang(self._attempt.dumps)

    def _placed(self, cause: Cause, ranks: list[int], nodes: list[str]) -> Cause:
        """Adds the group in which the others waited for these ranks, if they left dumps that show it."""
        cause = replace(cause, ranks=ranks, nodes=nodes)
        if (hang := self._dumped) and hang.group and set(hang.ranks) & set(ranks):
            cause.group, cause.collective = hang.group, hang.collective
            cause.summary += f" Others waited for it in the {hang.collective} of {hang.group}."
        return cause

    def _who(self, ranks: list[int], node: str | None = None) -> tuple[str, list[str]]:
        """Returns the subject of a sentence, and the nodes. `node` is what a launcher said."""
        places = self._places
        known = [places.nodes[rank] for rank in ranks if rank < len(places.nodes)]
        nodes = list(dict.fromkeys(known)) or ([node] if node else [])
        who = _named("rank", ranks).capitalize() if ranks else "The task"
        indices = {"PP": places.pp, "DP": places.dp, "CP": places.cp, "TP": places.tp}
        within = [
            f"{kind} rank {each[ranks[0]]}"
            for kind, each in indices.items()
            if len(ranks) == 1 and ranks[0] < len(each) and any(each)
        ]
        return who + (f" on {_listed(nodes)}" if nodes else "") + (f" ({', '.join(within)})" if within else ""), nodes

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._attempt.run_dir))


def hang_cause(hang: Hang) -> Cause:
    advice = _AFTER_A_HANG if hang.ranks else _CHECK_THE_NETWORK
    return Cause("hang", hang.summary, advice, list(hang.ranks), [], hang.group or None, hang.collective or None)


def nan_in_loss(progress: Progress) -> Cause | None:
    """Finds a NaN that no rank raised, since Megatron checks gradients only on real data."""
    if progress.nan_since is None:
        return None
    summary = f"The loss has not been a finite number since step {progress.nan_since:,}."
    return Cause(kinds.NAN, summary, _AFTER_A_NAN, step=progress.nan_since - 1)


def missing_nodes(late: LateNodes) -> Cause:
    parts = [_named(noun, each) for noun, each in (("node", late.nodes), ("rank", late.ranks)) if each]
    summary = f"The job never started on {', with '.join(parts)}."
    advice = f"{_LEAVE_OUT} If it is only slow, raise startup_timeout_s."
    return Cause("node_missing", summary, advice, late.ranks, late.nodes)


def _named(noun: str, names: list[int] | list[str]) -> str:
    return f"{noun}{'s' if len(names) > 1 else ''} {_listed(names)}"


def _listed(names: Iterable[int | str]) -> str:
    words = list(map(str, names))
    more = f" and {len(words) - _MOST_NAMED:,} more" if len(words) > _MOST_NAMED else ""
    return ", ".join(words[:_MOST_NAMED]) + more
