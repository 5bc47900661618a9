"""Stops a job whose nodes reached different plans, before the difference can hang it."""

from collections.abc import Iterable
from typing import NamedTuple

from nemo_overlap.node.hosts import name_some
from nemo_overlap.node.probe import node_name
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.plan import Plan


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
    who = "; ".join(f"{gpu} (plan {plan}) on {name_some(nodes)}" for (gpu, plan), nodes in sorted(by_plan.items()))
    if len({gpu for gpu, _ in by_plan}) > 1:
        way_out = "Ask for one type, with the executor's partition or constraint."
        raise JobError(error("mixed-gpus", f"This job has mixed GPU types: {who}. {way_out}"))
    way_out = "Give every rank the same arguments, and the same nemo-overlap, Transformer Engine and Apex."
    raise JobError(error("plans-differ", f"The ranks hold different plans: {who}. {way_out}"))
