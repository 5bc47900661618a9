"""What the planner cannot know, and the values that are worth a trial beside those of a given plan."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nemo_overlap.plan.parsing.userbuffer_table import Table
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.variables import CONNECTIONS, MARGINS, P2P_CHUNK_SIZE
from nemo_overlap.tuning import tables


class Change(NamedTuple):
    shown: str  # the value, in a candidate's name
    values: dict[str, Any]  # keys, or variables


class Knob(NamedTuple):
    name: str
    changes: Callable[[Plan], Iterator[Change]]


def _bucket_sizes(plan: Plan) -> Iterator[Change]:
    """Steps by a factor of four, and also of two once a trial has moved the size. FSDP has buckets of its own."""
    name, size = OverlapSettings.bucket_size.name, plan.overlap.bucket_size
    if not (size and plan.overlap.overlap_grad_reduce) or plan.layout.fsdp:
        return
    for factor in (4, 2) if plan.whys[name].origin == "measured" else (4,):
        for other in (size // factor, size * factor):
            if 0 < other < 2 * plan.job.model.parameters:
                yield Change(str(other), {name: other})


def _micro_batch_sizes(plan: Plan) -> Iterator[Change]:
    """Where there is an estimate, the layouts that it ranks have covered these."""
    size = plan.layout.micro_batch_size
    for other in () if plan.predicted.step else filter(None, (2 * size, size // 2)):
        yield Change(str(other), {Layout.micro_batch_size.name: other})


def _table(name: str, others: Callable[[Table], tables.Changes]) -> Knob:
    def changes(plan: Plan) -> Iterator[Change]:
        if plan.overlap.tp_comm_overlap:
            for shown, table in others(plan.overlap.tp_comm_overlap_cfg or {}):
                yield Change(shown, {OverlapSettings.tp_comm_overlap_cfg.name: table})

    return Knob(name, changes)


def _variables(names: tuple[str, ...], values: tuple[int, ...], plan: Plan) -> Iterator[Change]:
    for value in map(str, values):
        if plan.env.get(names[0]) not in (None, value):
            yield Change(value, dict.fromkeys(names, value))


def _sm_margins(plan: Plan) -> Iterator[Change]:
    return _variables(MARGINS, (0, 8, 24), plan)


def _connection_counts(plan: Plan) -> Iterator[Change]:
    """With one connection, the two streams of expert overlap would take turns."""
    return _variables((CONNECTIONS,), (8, 32) if plan.overlap.ep_overlap else (1, 8, 32), plan)


def _chunk_sizes(plan: Plan) -> Iterator[Change]:
    """NCCL caps our default at 512 KiB, so only smaller ones differ. It uses them only between nodes."""
    return _variables((P2P_CHUNK_SIZE,), (2**17, 2**18) if plan.job.num_nodes > 1 else (), plan)


def _switch(setting: Setting[bool], applies: Callable[[Plan], bool]) -> Knob:
    def changes(plan: Plan) -> Iterator[Change]:
        if applies(plan):
            other = not plan.pins()[setting]
            yield Change(str(other), {setting.name: other})

    return Knob(setting.name, changes)


# Those that may gain most come first, in case the budget ends. A switch that changes the variables precedes them.
KNOBS = (
    Knob(Layout.micro_batch_size.name, _micro_batch_sizes),
    _switch(OverlapSettings.ep_overlap, lambda plan: plan.layout.ep > 1),
    _switch(Layout.cuda_graphs, lambda plan: not plan.job.rehearsal),
    Knob(OverlapSettings.bucket_size.name, _bucket_sizes),
    _switch(OverlapSettings.overlap_p2p_comm_warmup_flush, lambda plan: plan.overlap.overlap_p2p_comm),
    _table("fprop_method", tables.other_scatter_methods),
    _table("dgrad_method", tables.other_dgrad_methods),
    _table("pipeline_sms", tables.other_pipeline_sms),
    _table("bulk_sms", tables.other_bulk_sms),
    Knob("connections", _connection_counts),
    Knob("sm_margin", _sm_margins),
    Knob("p2p_chunk_size", _chunk_sizes),
)
