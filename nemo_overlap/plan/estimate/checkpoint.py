"""What a checkpoint costs."""

from nemo_overlap.plan.records.job import Job


def save_lead_s(job: Job) -> int:
    """Says how long before its time is up a job starts to save: twice what a checkpoint should take, and a minute.

    The rates are assumptions about a busy parallel file system, not measurements.
    """
    return round(60 + 2 * checkpoint_bytes(job) / 1e9 / min(0.5 * job.num_nodes, 10))


def checkpoint_bytes(job: Job) -> int:
    return 14 * job.model.parameters  # 16-bit weights, and fp32 weights and two moments
