"""Stops a job whose nodes reached different plans, before the difference can hang it."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node.probe import node_name
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.plan import Plan

_WAIT_FOR_THE_REST_S = 5


class Vote(NamedTuple):
    gpu: str
    fingerprint: str
    node: str

    @classmethod
    def of(cls, plan: Plan) -> "Vote":
        return cls(plan.gpu, plan.fingerprint, node_name())


def require_agreement(votes: Iterable[Vote]) -> None:
    by_plan: dict[tuple[str, str], set[str]] = {}
    for vote in votes:
        by_plan.setdefault((vote.gpu, vote.fingerprint), set()).add(vote.node)
    if len(by_plan) < 2:
        return
    who = "; ".join(f"{gpu} (plan {plan}) on {_some(nodes)}" for (gpu, plan), nodes in sorted(by_plan.items()))
    if len({gpu for gpu, _ in by_plan}) > 1:
        way_out = "Ask for one type, with the executor's partition or constraint."
        raise JobError(error("mixed-gpus", f"This job has mixed GPU types: {who}. {way_out}"))
    way_out = "Give every rank the same arguments, and the same nemo-overlap, Transformer Engine and Apex."
    raise JobError(error("plans-differ", f"The ranks hold different plans: {who}. {way_out}"))


def _some(nodes: set[str], most: int = 32) -> str:
    rest = f" and {len(nodes) - most} more" if len(nodes) > most else ""
    return ", ".join(sorted(nodes)[:most]) + rest


def cast_vote(folder: Path, vote: Vote) -> None:
    """Compares plans with the nodes that have booted so far. Nobody waits: the last to vote sees all the others.

    This only saves time. Where the folder is read-only, or its listing lags, the ranks compare plans again later.
    """

    def cast_so_far() -> list[Vote]:
        return [Vote(*name.split("@", 2)) for name in os.listdir(folder)]  # noqa: PTH208 (the names are the data)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "@".join(vote)).touch()
        votes = cast_so_far()
        deadline = time.monotonic() + _WAIT_FOR_THE_REST_S
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 0))
        # The job is lost already; a short wait lets the message name every node.
        while len({v.fingerprint for v in votes}) > 1 and len(votes) < nodes and time.monotonic() < deadline:
            time.sleep(0.1)
            votes = cast_so_far()
    except OSError:
        return
    require_agreement(votes)
