"""The time and the disk of a whole run."""

from nemo_overlap.plan.estimate.checkpoint import checkpoint_bytes, host_bytes_per_node
from nemo_overlap.plan.estimate.memory import GIB
from nemo_overlap.plan.records.estimate import StepTime
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.run_estimate import RunEstimate
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule


def estimate_run(
    job: Job, layout: Layout, schedule: Schedule, options: RunOptions, step: StepTime | None
) -> RunEstimate | None:
    """Estimates a run of one of our recipes on real data. Any other keeps checkpoints in a way of its own."""
    steps = schedule.max_steps
    if not (job.recipe and steps) or job.synthetic_data or job.rehearsal:
        return None
    hours = steps * step.step_s / 3600 if step else None
    size_gib = checkpoint_bytes(job) / GIB
    most, milestones = _most_checkpoints(steps, options) if job.saves else (0, 0)
    return RunEstimate(
        steps=steps,
        tokens=steps * job.global_batch_size * job.seq_length + job.extra_tokens,
        days=None if hours is None else hours / 24,
        gpu_hours=None if hours is None else hours * job.gpus,
        validations=steps // schedule.validate_every if schedule.validate_every else 0,
        checkpoint_gib=size_gib,
        most_checkpoints=most,
        milestones=milestones,
        disk_gib=most * size_gib,
        host_gib_per_node=host_bytes_per_node(job, layout) / GIB if job.saves else 0,
    )


def _most_checkpoints(steps: int, options: RunOptions) -> tuple[int, int]:
    """Counts the checkpoints that exist during the last save, and the milestones among the earlier ones."""
    milestones = (steps - 1) // options.keep_every if options.keep_every else 0
    # Saves by the clock may come after any step.
    others = min(options.keep_last, (steps - 1) // (options.save_every or 1))
    return min(steps, milestones + others + 1), milestones
