"""Says when a job that can run would be clearly faster another way. It takes searches, so no compute node asks."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_overlap.plan.estimate.margin import LEAST_GAIN
from nemo_overlap.plan.findings import Finding, note, warning
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import END_STAGES, Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.search.layout_keys import keys_to_get
from nemo_overlap.plan.search.levers import LEVERS, with_levers

WORTH_A_CHANGE = 1.15  # well outside the time model's error on dense models
_FEWER_NODES_GAIN = 1.02
_FEWER_NODES_TRIED = 3


def better_plan_findings(plan: Plan, request: Request) -> Iterator[Finding]:
    """For a job whose layout the planner chooses."""
    if not (plan.ok and plan.predicted.step and plan.gpu in GPUS and (plan.job.variants or plan.job.searches)):
        return
    if plan.whys[Layout.tp.name].origin == "measured":  # trials have compared what these estimates would
        return
    keys = request.layout.only(each for each in settings_of(Layout) if request.pins.set_by_user(each))
    if keys := keys.without(END_STAGES):
        free = replace(request, pins=request.pins.without(each for each in settings_of(Layout) if each in keys))
        yield from faster_layout(plan, plan.job, free, f"Drop {keys}")
    yield from _fewer_nodes(plan, request)
    yield from smaller_gains(plan, request)


def smaller_gains(plan: Plan, request: Request) -> Iterator[Finding]:
    """Names the keys that are predicted to gain too little to be a default."""
    if not (plan.predicted.step and plan.gpu in GPUS):
        return
    job, hardware = plan.job, Hardware(GPUS[plan.gpu])
    switches = (OverlapSettings.ep_overlap, OverlapSettings.overlap_p2p_comm_warmup_flush)
    applies = (plan.layout.ep > 1, plan.overlap.overlap_p2p_comm)
    options = [
        Pins().pin(switch, True)
        for switch, possible in zip(switches, applies, strict=True)
        if possible and not (switch in request.pins or switch.of(plan.overlap))
    ]
    if job.recipe and (faster := with_levers(job, hardware, request, plan.layout)):
        options.insert(0, keys_to_get(faster, job, hardware, request, starting_from=LEVERS))
    gains = ((keys, _gain(resolve(job, hardware, request.with_pins(keys), advise=False), plan) - 1) for keys in options)
    if listed := [f"{gain:.1%} with {keys}" for keys, gain in gains if gain >= LEAST_GAIN]:
        message = f"On {plan.gpu}, the estimate gains {', and '.join(listed)}."
        yield note("smaller-gain", f"{message} That is too little for a default that no GPU has measured.")


def faster_layout(plan: Plan, job: Job, request: Request, way: str) -> Iterator[Finding]:
    """Compares the plan with that of `job` and `request`, which is what following `way` gives."""
    other = resolve(job, Hardware(GPUS[plan.gpu]), request, advise=False)
    if (gain := _gain(other, plan)) >= WORTH_A_CHANGE:
        yield warning(
            "faster-layout",
            f"On {plan.gpu}, {_described(other.layout)} is predicted to train {gain:.2f} times as fast as "
            f"{_described(plan.layout)}. {way} to get it.",
        )


def _fewer_nodes(plan: Plan, request: Request) -> Iterator[Finding]:
    job = plan.job
    if job.num_nodes.bit_count() == 1:  # a power of two divides whatever a smaller count does
        return
    for nodes in range(job.num_nodes - 1, max(0, job.num_nodes - 1 - _FEWER_NODES_TRIED), -1):
        smaller = resolve(job.on_nodes(nodes), Hardware(GPUS[plan.gpu]), request, advise=False)
        if (gain := _gain(smaller, plan)) >= _FEWER_NODES_GAIN:
            yield warning(
                "fewer-nodes-faster",
                f"On {plan.gpu}, {nodes} nodes are predicted to train {gain - 1:.0%} more tokens a second in all than "
                f"{job.num_nodes}, because they allow {smaller.layout}. Set num_nodes={nodes}.",
            )
            return


def _gain(other: Plan, plan: Plan) -> float:
    """Compares the tokens a second of all GPUs. A plan that cannot run, or is short of memory, gains nothing."""
    doubts = {finding.code for finding in other.findings} & {"memory-tight", "out-of-memory"}
    if doubts or not (other.ok and other.predicted.step and plan.predicted.step):
        return 0
    of_other, of_plan = (each.tokens_per_s_per_gpu for each in (other.predicted.step, plan.predicted.step))
    return of_other * other.job.gpus / (of_plan * plan.job.gpus)


def _described(layout: Layout) -> str:
    recompute = " with recompute" if layout.recompute == "full" else ""
    return f"{layout} at micro-batch {layout.micro_batch_size}{recompute}"
