"""What one rank of a pipeline stage holds: layers, parameters, and the bytes that each takes."""

from typing import NamedTuple

from nemo_overlap.plan.parsing.pipeline_layout import LAYER, parse_chunks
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
    if stated := _stated_chunks(layout):
        return sum(stated[rank::pp])
    middle = (layout.pipeline_slots(job) - sum(ends)) / max(1, pp - len(ends))
    if rank == 0:
        return layout.first_stage_layers or middle - int(layout.embedding_as_layer)
    if rank == pp - 1:
        return layout.last_stage_layers or middle - int(layout.loss_as_layer)
    return middle


def _stated_chunks(layout: Layout) -> list[int]:
    """Counts each chunk's layers, where a layout string states them."""
    try:
        return [chunk.count(LAYER) for chunk in parse_chunks(layout.pipeline_layout)] if layout.pipeline_layout else []
    except ValueError:  # a rule reports it
        return []


def _dense_layers_of(job: Job, layout: Layout, rank: int, layers: float) -> float:
    """Deals the leading ones out to the chunks in their order, and spreads the others evenly."""
    model, pp = job.model, layout.pp
    stated = _stated_chunks(layout)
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
    alike_from = layout.pp if layout.pipeline_layout is not None else 1 + job.model.leading_dense_layers
    ranks = {*range(min(alike_from + 1, layout.pp)), layout.pp - 1}
    return [stage_at(job, layout, rank) for rank in sorted(ranks)]


def recomputes(job: Job, layout: Layout, module: str) -> bool:
    """Tells whether selective recompute runs this part of each layer again."""
    return layout.recompute == "selective" and module in (job.config.recompute_modules or ("core_attn",))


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
