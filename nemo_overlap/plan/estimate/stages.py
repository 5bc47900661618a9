"""What one rank of a pipeline stage holds: layers, parameters, and the bytes that each takes."""

from typing import NamedTuple

from nemo_overlap.plan.parsing.recompute_modules import module_list
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


class Stage(NamedTuple):
    rank: int
    layers: float  # with those of multi-token prediction
    dense_layers: float  # those among them that have no experts, in a model that has some
    last: bool
    # Parameters on one rank, before FSDP or the distributed optimizer shards them.
    dense: float
    experts: float
    embeddings: float


def layer_parameters(job: Job, layout: Layout) -> tuple[float, float]:
    """Counts those of one layer on one rank: outside the experts, and in them."""
    model = job.model
    outside = (model.attention_parameters + model.shared_parameters) / layout.tp
    if model.kv_rank:  # every TP rank holds the compressing matrices whole
        outside += model.hidden * (model.q_rank + model.kv_rank + model.rope_dim) * (1 - 1 / layout.tp)
    if not model.experts:
        return outside + model.mlp_parameters / layout.tp, 0
    return outside, model.mlp_parameters * model.experts / (layout.ep * layout.etp)


def is_adapted(job: Job, linear: str) -> bool:
    return linear in (job.adapted_linears or ())


def trained_part(job: Job, layout: Layout, stage: Stage) -> Stage:
    """Returns the stage with only the parameters that have gradients: all of them, or the adapters'."""
    if not job.adapters:
        return stage
    model = job.model
    linears = (*model.attention_linears, *model.mlp_linears(model.ffn))
    widths = sum(linear.inputs + linear.outputs for linear in linears if is_adapted(job, linear.name))
    return stage._replace(dense=stage.layers * widths * job.adapter_rank / layout.tp, experts=0, embeddings=0)


def embedding_parameters(job: Job, layout: Layout) -> float:
    """Counts those of the embedding, or of the output layer, on one rank."""
    return job.model.vocab * job.model.hidden / layout.tp


def expert_replicas(layout: Layout) -> int:
    return max(1, layout.gpus // (layout.etp * layout.ep * layout.pp))


def shard_parameters(layout: Layout, stage: Stage) -> float:
    """Counts those of which one rank holds the optimizer's state."""
    of_all = (stage.dense + stage.embeddings) / layout.replicas + stage.experts / expert_replicas(layout)
    return of_all * layout.optimizer_instances


def stage_at(job: Job, layout: Layout, rank: int) -> Stage:
    model, last = job.model, rank == layout.pp - 1
    layers = _layers_of(job, layout, rank)
    embeddings = int(rank == 0) + int(last and not (layout.pp == 1 and model.tied_embeddings))
    dense, experts = layer_parameters(job, layout)
    dense_layers = _dense_layers_of(job, layout, rank, layers) if model.dense_layers else 0
    others = dense_layers * layer_parameters(job.all_dense, layout)[0] if dense_layers else 0
    if last and model.prediction_layers:  # each joins a hidden state to the next token's embedding
        layers += model.prediction_layers
        others += model.prediction_layers * 2 * model.hidden**2 / layout.tp
        embeddings += rank > 0
    usual, embedding = layers - dense_layers, embedding_parameters(job, layout)
    return Stage(rank, layers, dense_layers, last, usual * dense + others, usual * experts, embeddings * embedding)


def _layers_of(job: Job, layout: Layout, rank: int) -> float:
    pp, ends = layout.pp, layout.end_stages
    if pp == 1:
        return job.model.layers
    if stated := layout.stated_chunks:
        return sum(stated[rank::pp])
    middle = (layout.pipeline_slots(job) - sum(ends)) / max(1, pp - len(ends))
    if rank == 0:
        return layout.first_stage_layers or middle - int(layout.embedding_as_layer)
    if rank == pp - 1:
        return layout.last_stage_layers or middle - int(layout.loss_as_layer)
    return middle


def chunk_layers(job: Job, layout: Layout) -> tuple[float, ...]:
    """Counts the layers of each chunk, in the order that the chunks run."""
    pp, vp = layout.pp, layout.vp
    if layout.stated_chunks:
        return layout.stated_chunks
    if layout.end_stages:
        return tuple(_layers_of(job, layout, rank) / vp for rank in range(pp)) * vp
    chunks = [layout.pipeline_slots(job) / (pp * vp)] * (pp * vp)
    chunks[0] -= layout.embedding_as_layer
    chunks[-1] -= layout.loss_as_layer
    return tuple(chunks)


def _dense_layers_of(job: Job, layout: Layout, rank: int, layers: float) -> float:
    """Deals the leading ones out to the chunks in their order, and spreads the others evenly."""
    model, pp = job.model, layout.pp
    stated = layout.stated_chunks
    left, leading = float(model.leading_dense_layers), 0.0
    for chunk in range(len(stated) or pp * layout.vp):
        if left <= 0:
            break
        taken = min(left, stated[chunk] if stated else _layers_of(job, layout, chunk % pp) / layout.vp)
        left -= taken
        leading += taken if chunk % pp == rank else 0
    spread = (model.dense_layers - model.leading_dense_layers) / max(1, model.layers - model.leading_dense_layers)
    return leading + (layers - leading) * spread


def distinct_stages(job: Job, layout: Layout) -> list[Stage]:
    """Returns the stages that could be the fullest or the slowest. The others do one's work, with less in flight."""
    pp, chunks = layout.pp, layout.stated_chunks
    ranks = {*range(min(2 + job.model.leading_dense_layers, pp)), pp - 1}
    if chunks:
        ranks |= {rank for rank in range(1, pp) if chunks[rank::pp] != chunks[rank - 1 :: pp]}
    return [stage_at(job, layout, rank) for rank in sorted(ranks)]


def recomputes(layout: Layout, module: str) -> bool:
    """Tells whether selective recompute runs this part of each layer again."""
    return layout.recompute == "selective" and module in module_list(layout.recompute_modules)


def recomputed_layers(stage: Stage, layout: Layout) -> float:
    if chunks := layout.stated_chunks[stage.rank :: layout.pp]:
        return sum(min(layers, layout.recompute_layers) for layers in chunks)
    return min(stage.layers, layout.recompute_layers * layout.vp)


def value_bytes(job: Job) -> int:
    """Sizes a weight or an activation that is not in FP8."""
    return 4 if job.precision == "fp32" else 2


def quantised_bytes(job: Job) -> float:
    """Sizes an element of one quantised copy, without scales that take under a twentieth; 0 if there is none."""
    return 1 / 2 + 1 / 16 if job.precision == "nvfp4" else job.fp8


def gradient_bytes(job: Job) -> int:
    return 4 if job.grad_reduce_in_fp32 else value_bytes(job)


def gathered_weight_bytes(job: Job) -> int:
    """Sizes a layer's weight as data parallelism gathers it. Formats with blocks gather in bf16, and then quantise."""
    one_scale = job.precision in ("fp8", "fp8_current")
    return 1 if one_scale and job.config.fp8_param_gather is not False else value_bytes(job)
