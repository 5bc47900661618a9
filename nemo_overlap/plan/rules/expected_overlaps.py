"""What the overlap rules would decide for a layout, which is how the search prices it."""

from typing import NamedTuple

from nemo_overlap.plan.estimate.layer_time import LayerTime
from nemo_overlap.plan.estimate.overlaps import Overlaps, overlaps_in_force
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules.context_limits import configured_context
from nemo_overlap.plan.rules.data_overlap import decide_bucket_size, switch_data_overlap
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.expert_overlap import suits_model
from nemo_overlap.plan.rules.further_overlaps import decide_further_overlaps
from nemo_overlap.plan.rules.pipeline_overlap import decide_deferral, schedule_errors, switch_p2p
from nemo_overlap.plan.rules.tensor_overlap import switch_tensor_overlap


class Expected(NamedTuple):
    overlaps: Overlaps
    conflicts: bool  # the layout's schedule cannot run with the settings that were asked for


def expects_tensor_overlap(job: Job, hardware: Hardware, request: Request, layout: Layout) -> bool:
    return switch_tensor_overlap(job, hardware, layout, Decisions(request))


def may_defer(job: Job, request: Request) -> bool:
    """Tells whether any layout could get deferral, so that a bound on the step time can allow for it."""
    return job.deferral_limit is not None or request.pins[OverlapSettings.defer_embedding_wgrad_compute]


def expected_overlaps(
    job: Job,
    hardware: Hardware,
    request: Request,
    layout: Layout,
    context: ContextParallelPlan | None = None,
    *,
    fitted: bool = False,
    layer: LayerTime | None = None,
) -> Expected:
    """Runs the resolver's own rules, and discards their reasons.

    Deferral and expert overlap that nobody asked for take only the memory that a layout leaves. So they count once the
    layout has been `fitted` to memory, and not before. `layer` saves timing it again.
    """
    decisions = Decisions(request)
    context = context or configured_context(job, layout) or ContextParallelPlan(layout.cp)
    switch_tensor_overlap(job, hardware, layout, decisions)
    switch_p2p(layout, decisions)
    switch_data_overlap(job, layout, decisions)
    decide_bucket_size(job, hardware.gpu, layout, decisions)
    decide_further_overlaps(job, hardware.gpu, layout, context, decisions, priced=fitted, layer=layer)
    if decisions.asked(OverlapSettings.defer_embedding_wgrad_compute) or (fitted and may_defer(job, request)):
        decide_deferral(job, hardware, layout, context, decisions)
    overlaps = overlaps_in_force(job, layout, decisions.overlap_settings(), context)
    lacks_ep_overlap = request.pins[OverlapSettings.ep_overlap] and suits_model(job) and not overlaps.ep
    return Expected(overlaps, conflicts=lacks_ep_overlap or any(schedule_errors(layout, decisions)))
