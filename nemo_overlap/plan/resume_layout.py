"""The layout of a resumed run, which its checkpoint may bind."""

import math
from dataclasses import replace
from typing import Any

from nemo_overlap.plan.findings import Finding, error, note
from nemo_overlap.plan.keys import SPEED, STATE
from nemo_overlap.plan.parsing.pipeline_split import EVEN, parse_chunks
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import MEMORY_SAVERS, Layout, layout_pins
from nemo_overlap.plan.records.observed_config import EXPERT_KERNELS, RecipeSettings
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.rules.recipe_settings import why_no_router_fusion

_AS_BEFORE = "There is a checkpoint, so the run keeps what its record says."
_DTYPES = (Job.precision, Job.grad_reduce_in_fp32)  # Megatron names each bucket by them
_NOT_RECORDED = Why("The run began before plans chose this.", "record")
_UNBIND = (
    "Resume it once as it was, on GPUs where that layout works, until it has saved: a checkpoint of this release loads "
    "into any layout (docs/resharding.md has the exceptions). Or start a run under another name with restore_from, "
    "which keeps only the weights."
)


def resolve_for_checkpoint(job: Job, hardware: Hardware, request: Request, before: Pins, reshardable: bool) -> Plan:
    """Makes a plan that can load the checkpoint. `before` has the settings and the GPUs of the run's last attempt."""
    state, pins = before.only(STATE), request.pins
    if job.rehearsal and state[Layout.pipeline_split] != EVEN and not pins.set_by_user(Layout.pipeline_split):
        own = (each for each in (Layout.pipeline_split, Layout.vp) if not pins.set_by_user(each))
        request = replace(request, pins=pins.without(own))  # a rehearsal's defaults give way to the run's split
    if reshardable or not job.distributed_optimizer:  # without it, the state never lies in buckets
        plan = _best_plan(job, hardware, request, before)
        return plan.with_findings(*_free_verdict(plan, state))
    plan = resolve(job, hardware, _as_it_ran(job, request, before))
    return plan.with_findings(_bound_verdict(plan, state | before.only(_DTYPES)))


def _best_plan(job: Job, hardware: Hardware, request: Request, before: Pins) -> Plan:
    """Keeps the layout, which repeats an unbroken run to the bit, unless there is a reason to choose afresh."""
    layout = before.only(STATE).only(settings_of(Layout))
    if before.get(Job.gpu) not in (None, hardware.gpu.key) or _changes(layout, request.pins):
        return resolve(job, hardware, request)

    resized = any(before.get(size) not in (None, size.of(job)) for size in (Job.num_nodes, Job.gpus_per_node))
    if resized:  # whether gradients can overlap depends on the number of replicas
        before = before.without([OverlapSettings.overlap_grad_reduce])
    kept = resolve(job, hardware, _as_it_ran(job, request, before), advise=False)
    if kept.ok and not resized:
        return kept
    fresh = resolve(job, hardware, request)
    is_better = fresh.ok and _changes(layout, fresh.pins()) and _step_s(fresh) < _step_s(kept)
    return kept if kept.ok and not is_better else fresh


def _as_it_ran(job: Job, request: Request, before: Pins) -> Request:
    """Adds the run's layout and its levers, where the request does not state others."""
    older = layout_pins(pipeline_split=EVEN, optimizer_instances=1)
    older = older.pin(OverlapSettings.ep_overlap, False).pin(OverlapSettings.overlap_p2p_comm_warmup_flush, False)
    if job.recipe and job.model.experts:
        older |= Pins.named({kernel.name: False for kernel in EXPERT_KERNELS})
    levers = older.because(_NOT_RECORDED) | before.only(SPEED)
    if why_no_router_fusion(job):
        levers = levers.without([RecipeSettings.moe_router_fusion])
    if request.layout.only(MEMORY_SAVERS) or levers[Layout.recompute_modules] == Layout.recompute_modules.default:
        levers = levers.without([Layout.recompute_modules])
    if request.pins.only([OverlapSettings.overlap_p2p_comm, OverlapSettings.batch_p2p_comm]):
        levers = levers.without([OverlapSettings.overlap_p2p_comm_warmup_flush])
    return request.with_fallbacks(levers | before.only(STATE))


def _step_s(plan: Plan) -> float:
    return plan.predicted.step.step_s if plan.predicted.step else math.inf


def _changes(before: Pins, now: Pins) -> str:
    known = (each for each in (*STATE, *_DTYPES) if each in before and each in now)
    changed = [each for each in known if _as_saved(each, now[each]) != _as_saved(each, before[each])]
    return ", ".join(f"{setting.name}={now[setting]} (it was {before[setting]})" for setting in changed)


def _as_saved(setting: Setting[Any], value: Any) -> Any:
    """Returns what a checkpoint shows of a value. The first release recorded each of these precisions as fp8."""
    if setting is Layout.pipeline_split and value != EVEN:
        return parse_chunks(value)
    return "fp8" if value in ("fp8_current", "fp8_block") else value


def _free_verdict(plan: Plan, state: Pins) -> list[Finding]:
    if not plan.ok:
        return []  # its own errors have the way out, since the checkpoint stands in the way of nothing
    if changes := _changes(state, plan.pins()):
        message = f"The run goes on with {changes}. Its optimizer state is converted as it loads."
        return [note("resharded", message)]
    return [note("resumed", _AS_BEFORE)]


def _bound_verdict(plan: Plan, state: Pins) -> Finding:
    if changes := _changes(state, plan.pins()):
        problem = f"The checkpoint's optimizer state cannot be loaded with {changes}."
    elif not plan.ok:
        problem = (
            f"With this checkpoint the run must keep its layout and its global batch of {plan.job.global_batch_size}, "
            f"and they do not work on {plan.job.gpus} {plan.gpu}."
        )
    else:
        return note("resumed", _AS_BEFORE)
    return error("cannot-resume", f"{problem} Nothing was changed. {_UNBIND}")
