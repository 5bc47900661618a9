"""What a checkpoint costs."""

from nemo_overlap.plan.estimate.stages import (
    Stage,
    distinct_stages,
    embedding_parameters,
    expert_replicas,
    layer_parameters,
)
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

_WEIGHT_BYTES = 2
_STATE_BYTES = 12  # an fp32 weight and two moments


def save_lead_s(job: Job) -> int:
    """Says how long before its time is up a job starts to save: twice what a checkpoint should take, and a minute.

    The rates are assumptions about a busy parallel file system, not measurements.
    """
    return round(60 + 2 * checkpoint_bytes(job) / 1e9 / min(0.5 * job.num_nodes, 10))


def checkpoint_bytes(job: Job) -> int:
    return (_WEIGHT_BYTES + _STATE_BYTES) * job.model.parameters


def host_bytes_per_node(job: Job, layout: Layout) -> int:
    """Sizes the host memory that checkpoints take on the fullest node: for a save, or for a resume if that is more."""
    saving = max(_saving_bytes(job, layout, stage) for stage in distinct_stages(job, layout))
    # On another layout, a rank reads one fp32 piece of one parameter at a time, and the reader holds it twice.
    resharding = 2 * 4 * max(embedding_parameters(job, layout), *layer_parameters(job, layout))
    return round(job.gpus_per_node * max(saving, resharding))


def _saving_bytes(job: Job, layout: Layout, stage: Stage) -> float:
    """Sizes what one rank copies to the host."""
    dense = stage.dense + stage.embeddings
    share = dense / layout.replicas + stage.experts / expert_replicas(layout)
    # For Megatron's own reshardable format, each rank gathers the state of all its replicas.
    state = dense + stage.experts if job.config.ckpt_optim_fully_reshardable else share
    return _WEIGHT_BYTES * share + _STATE_BYTES * state
