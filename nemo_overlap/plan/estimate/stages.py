"""What one rank of a pipeline stage holds: layers, parameters, and the bytes that each takes."""

from typing import NamedTuple

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


class Stage(NamedTuple):
    rank: int
    layers: float
    last: bool
    # Parameters on one rank, before FSDP or the distributed optimizer shards them.
    dense: float
    experts: float
    embeddings: float


def layer_parameters(job: Job, layout: Layout) -> tuple[float, float]:
    """Counts those of one layer on one rank: outside the experts, and in them."""
    model = job.model
    if not model.experts:
        return (model.attention_parameters + model.mlp_parameters) / layout.tp, 0
    return model.attention_parameters / layout.tp, model.mlp_parameters * model.experts / (layout.ep * layout.etp)


def embedding_parameters(job: Job, layout: Layout) -> float:
    """Counts those of the embedding, or of the output layer, on one rank."""
    return job.model.vocab * job.model.hidden / layout.tp


def expert_replicas(layout: Layout) -> int:
    return max(1, layout.gpus // (layout.etp * layout.ep * layout.pp))


def stage_at(job: Job, layout: Layout, rank: int) -> Stage:
    pp, first, last = layout.pp, layout.first_stage_layers, layout.last_stage_layers
    ends = layout.end_stages
    middle = (layout.pipeline_slots(job) - sum(ends)) / max(1, pp - len(ends))
    if pp == 1:
        layers, embeddings = float(job.model.layers), 1 if job.model.tied_embeddings else 2
    elif rank == 0:
        layers, embeddings = first or middle - int(layout.embedding_as_layer), 1
    elif rank == pp - 1:
        layers, embeddings = last or middle - int(layout.loss_as_layer), 1
    else:
        layers, embeddings = middle, 0
    dense, experts = layer_parameters(job, layout)
    embedding = embedding_parameters(job, layout)
    return Stage(rank, layers, rank == pp - 1, layers * dense, layers * experts, embeddings * embedding)


def distinct_stages(job: Job, layout: Layout) -> list[Stage]:
    """Returns the first stage, the second and the last. The others do the second's work, with less in flight."""
    return [stage_at(job, layout, rank) for rank in sorted({0, min(1, layout.pp - 1), layout.pp - 1})]


def recomputed_layers(stage: Stage, layout: Layout) -> float:
    return min(stage.layers, layout.recompute_layers * layout.vp)


def value_bytes(job: Job) -> int:
    """Sizes a weight or an activation that is not in FP8."""
    return 4 if job.precision == "fp32" else 2


def gradient_bytes(job: Job) -> int:
    return 4 if job.grad_reduce_in_fp32 else value_bytes(job)


def gathered_weight_bytes(job: Job) -> int:
    """Sizes a layer's weight as data parallelism gathers it. MXFP8 gathers in bf16 and quantises afterwards."""
    return 1 if job.precision == "fp8" and job.config.fp8_param_gather is not False else value_bytes(job)
