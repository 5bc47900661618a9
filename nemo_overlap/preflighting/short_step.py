"""The shortest steps that show what the job's own would."""

from nemo_overlap.plan.estimate.activations import chunks_in_flight
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.records.plan import Plan

STEPS = 2  # Adam's state appears at the end of the first


def fewest_micro_batches(plan: Plan) -> int:
    """Returns the shortest step that Megatron allows. Its drain of deferred gradients fails with one micro-batch."""
    return max(_group_size(plan), 2 if plan.overlap.defer_embedding_wgrad_compute else 1)


def _group_size(plan: Plan) -> int:
    """Returns the size of the groups in which the interleaved schedule runs micro-batches."""
    layout = plan.layout
    return (plan.job.config.microbatch_group_size_per_vp_stage or layout.pp) if layout.interleaved else 1


def micro_batches_for_peak(plan: Plan, stage: int) -> int:
    """Returns the shortest step in which this stage holds as much as it does in the job's."""
    job, layout, group = plan.job, plan.layout, _group_size(plan)
    whole = layout.micro_batches(job)
    in_flight = chunks_in_flight(job, whole, layout.pp, layout.vp, stage)
    in_flight += plan.overlap.ep_overlap and layout.interleaved  # its warm-up is one pass longer
    needed = in_flight // layout.vp + 1  # one more, so that a forward pass follows a backward pass
    if layout.stated_chunks and layout.interleaved:  # the peak may come at any chunk of the next group
        needed += group
    deferred = overlaps_in_force(job, layout, plan.overlap, plan.context).deferred_micro_batches
    if deferred and stage == layout.pp - 1:
        needed = deferred + 1 + (group if layout.interleaved else 0)  # the last group runs with fewer in flight
    return min(whole, -(-needed // group) * group)
