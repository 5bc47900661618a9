"""Which parallelism a transfer serves. Where the trace does not say, its kind is the name of its collective."""

import re
from collections.abc import Iterable

import msgspec

from nemo_overlap.report.trace import Event, Group, Trace

PARALLELISMS = ("tp", "cp", "ep", "pp", "dp")
SEND_RECEIVE = "send/recv"

# Megatron's descriptions of its process groups. The others carry only scalars, such as the gradient norm.
_GROUPS = {
    "tp": re.compile(r"(TENSOR_MODEL|EXPERT_TENSOR)_PARALLEL_GROUP"),
    "cp": re.compile(r"(HIERARCHICAL_)?CONTEXT_PARALLEL_GROUP"),
    "ep": re.compile(r"EXPERT_(TENSOR_AND_)?MODEL_PARALLEL_GROUP"),
    "pp": re.compile(r"(PIPELINE_MODEL_PARALLEL|(POSITION_)?EMBEDDING)_GROUP"),
    "dp": re.compile(r"(HIERARCHICAL_)?(INTRA_PARTIAL_)?(EXPERT_)?DATA_PARALLEL_GROUP"),
}
_COLLECTIVES = {
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "crossdevicereduce": "all-reduce",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send": SEND_RECEIVE,
    "recv": SEND_RECEIVE,
}
_USERS_OF = {SEND_RECEIVE: {"pp", "cp", "ep"}, "all-to-all": {"ep", "cp"}}


class _KernelArguments(msgspec.Struct):
    group: str = msgspec.field(default="", name="Process Group Description")
    collective: str = msgspec.field(default="", name="Collective name")


def collective_of(name: str) -> str:
    letters = name.lower().replace("_", "")
    return next((kind for part, kind in _COLLECTIVES.items() if part in letters), "other")


def parallelism_of(description: str) -> str | None:
    return next((kind for kind, pattern in _GROUPS.items() if pattern.match(description)), None)


def parallelisms_in(groups: Iterable[Group]) -> set[str]:
    """Returns the parallelisms that have a group of several ranks. It is empty unless Megatron made the groups."""
    return {kind for group in groups if group.pg_size > 1 and (kind := parallelism_of(group.pg_desc))}


def stage_of(trace: Trace) -> int | None:
    """A trace lists the groups of its own rank, and a pipeline's ranks are in the order of its stages."""
    pipelines = (group.ranks for group in trace.groups if group.pg_desc == "PIPELINE_MODEL_PARALLEL_GROUP")
    return next(
        (ranks.index(trace.rank) for ranks in pipelines if trace.rank is not None and trace.rank in ranks), None
    )


def nccl_kind(kernel: Event, in_use: set[str]) -> str:
    try:
        arguments = msgspec.json.decode(kernel.args, type=_KernelArguments)
    except (msgspec.DecodeError, UnicodeDecodeError):
        arguments = _KernelArguments()
    return parallelism_of(arguments.group) or by_elimination(collective_of(arguments.collective or kernel.name), in_use)


def by_elimination(collective: str, in_use: set[str]) -> str:
    """Returns the only parallelism in use that makes this collective, or else the collective's name.

    It is for gloo, which names no group, and for PP 2, where Megatron sends one way through the default group.
    """
    users = in_use & _USERS_OF.get(collective, set())
    return users.pop() if len(users) == 1 else collective
