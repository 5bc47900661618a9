"""What else a run on real data could do: go on with fewer nodes, or without its margin.

The answers take searches, so only `explain` and `check` ask for them, and no compute node does.
"""

from dataclasses import replace

from nemo_overlap.plan.estimate.memory import keeps_margin
from nemo_overlap.plan.records.hardware import GPUS, Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_estimate import SmallerRun
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.search.node_counts import smaller_node_counts

_PLANNED_IN_FULL = 2  # of the smaller node counts


def with_alternatives(plan: Plan, request: Request, probed: Gpu | None = None) -> Plan:
    """Completes `plan.run`, for the probed GPU or else the table's."""
    if not (plan.run and plan.predicted.memory):
        return plan
    hardware = Hardware(probed or GPUS[plan.gpu])
    # A resumed run keeps its global batch, and its checkpoint loads into any layout.
    same_batch = replace(plan.job, samples_per_gpu=None)
    any_layout = replace(request, pins=request.pins.without(settings_of(Layout)))
    counts = tuple(smaller_node_counts(same_batch, hardware, any_layout))
    nearest = (_smaller_run(same_batch.on_nodes(nodes), hardware, any_layout) for nodes in counts[:_PLANNED_IN_FULL])
    margin_cost = _margin_cost(plan, hardware, request)
    run = replace(plan.run, margin_cost=margin_cost, smaller_node_counts=counts, smaller_runs=tuple(nearest))
    return replace(plan, run=run)


def _smaller_run(job: Job, hardware: Hardware, request: Request) -> SmallerRun:
    plan = resolve(job, hardware, request, advise=False)
    memory, days = plan.predicted.memory, plan.run.days if plan.run else None
    return SmallerRun(job.num_nodes, str(plan.layout), days, bool(memory and keeps_margin(job, hardware.gpu, memory)))


def _margin_cost(plan: Plan, hardware: Hardware, request: Request) -> float | None:
    if not (plan.predicted.spare_memory_gib and plan.predicted.step):
        return None
    without = resolve(replace(plan.job, spare_memory_gib=0), hardware, request, advise=False).predicted.step
    return max(0.0, plan.predicted.step.step_s / without.step_s - 1) if without else None
