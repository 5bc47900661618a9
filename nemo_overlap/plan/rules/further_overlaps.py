"""The two overlaps that NVIDIA's recipes leave off, and that are on by default only for a clear predicted gain."""

from nemo_overlap.plan.estimate.gains import Gains
from nemo_overlap.plan.estimate.layer_time import LayerTime
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.estimate.step_time import has_step_estimate
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.expert_overlap import decide_expert_overlap
from nemo_overlap.plan.rules.pipeline_overlap import decide_warmup_flush


def decide_further_overlaps(
    job: Job,
    gpu: Gpu,
    layout: Layout,
    context: ContextParallelPlan,
    decisions: Decisions,
    *,
    priced: bool,
    layer: LayerTime | None = None,
) -> None:
    """Decides both. Only a layout that can run may be `priced`; in any other, they are as they were asked for."""
    gains = None
    if priced and (layout.ep > 1 or layout.interleaved) and decisions.request.tunes and has_step_estimate(job, gpu):
        gains = Gains(job, gpu, layout, overlaps_in_force(job, layout, decisions.overlap_settings(), context), layer)
    decide_expert_overlap(job, layout, decisions, gains)
    decide_warmup_flush(decisions, gains)
