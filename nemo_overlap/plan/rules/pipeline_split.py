"""Whether the layers can be shared out over the pipeline's chunks as the layout says."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.parsing.pipeline_layout import EMBEDDING, LAYER, LOSS, PREDICTION, parse_chunks
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.setting import Setting


def divisors_in_words(number: int, largest: int = 64) -> str:
    return ", ".join(str(d) for d in range(1, min(number, largest) + 1) if number % d == 0)


def split_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    ends = layout.end_stages
    ways = (layout.pipeline_layout is not None, bool(ends), layout.embedding_as_layer or layout.loss_as_layer)
    if sum(ways) > 1:
        yield _two_ways(layout)
    elif layout.pipeline_layout is not None:
        if rule := _broken_rule(job, layout, layout.pipeline_layout):
            yield error("pipeline-layout", f"pipeline_model_parallel_layout={layout.pipeline_layout!r:.200} {rule}.")
    elif ends:
        vp, middle_layers, middle_stages = layout.vp, job.model.layers - sum(ends), layout.pp - len(ends)
        middle_fits = middle_layers % (middle_stages * vp) == 0 if middle_stages > 0 else middle_layers == 0
        if not middle_fits or middle_layers < 0 or any(n % vp for n in ends):
            yield error(
                "layers-by-pipeline",
                f"End stages of {ends} layers leave {middle_layers} for {middle_stages} other stages, and every stage "
                f"must divide by VP {vp}. Change the end stages, pp or vp.",
            )
    elif (slots := layout.pipeline_slots(job)) % (layout.pp * layout.vp):
        counted = f" ({job.model.layers}, with the embedding or the loss counted)" if slots > job.model.layers else ""
        yield error(
            "layers-by-pipeline",
            f"{slots} layers{counted} must divide by PP x VP = {layout.pp} x {layout.vp} = {layout.pp * layout.vp}. "
            f"Make pp x vp one of {divisors_in_words(slots, 128)}.",
        )


def chunk_sizes(job: Job, layout: Layout) -> set[int]:
    """Returns the numbers of layers that the chunks have, in a layout that has no split error."""
    if layout.pipeline_layout is not None:
        return {chunk.count(LAYER) for chunk in parse_chunks(layout.pipeline_layout)}
    if ends := layout.end_stages:
        middle_stages = layout.pp - len(ends)
        middle = [(job.model.layers - sum(ends)) // middle_stages] if middle_stages > 0 else []
        return {layers // layout.vp for layers in (*ends, *middle)}
    count = layout.pp * layout.vp
    sizes = [layout.pipeline_slots(job) // count] * count
    sizes[0] -= layout.embedding_as_layer
    sizes[-1] -= layout.loss_as_layer
    return set(sizes)


def _two_ways(layout: Layout) -> Finding:
    settings: tuple[Setting[Any], ...] = (
        Layout.pipeline_layout,
        Layout.first_stage_layers,
        Layout.last_stage_layers,
        Layout.embedding_as_layer,
        Layout.loss_as_layer,
    )
    fields = ", ".join(setting.targets[0].field for setting in settings if setting.of(layout))
    message = (
        f"trainer.strategy has {fields}. Megatron takes one way to split the layers: a layout, the sizes of the end "
        "stages, or the account_for flags. Unset the others."
    )
    return error("pipeline-layout", message)


def _broken_rule(job: Job, layout: Layout, stated: str | list[list[str]]) -> str | None:
    try:
        chunks = parse_chunks(stated)
    except ValueError as rule:
        return str(rule)
    letters, layers, predictions = "".join(chunks), job.model.layers, job.config.mtp_num_layers or 0
    if letters != EMBEDDING + LAYER * layers + PREDICTION * predictions + LOSS:
        parts = f"{layers} layers" + (f", {predictions} of multi-token prediction" if predictions else "")
        return f"has {letters.count(LAYER)} layers. It must hold the embedding, {parts} and the loss, in that order"
    if chunks[-1].count(PREDICTION) != predictions:
        return "must have multi-token prediction in its last chunk, with the loss"
    if len(chunks) % layout.pp:
        return f"has {len(chunks)} chunks, which must divide by PP {layout.pp}. Change the layout or pp"
    if len(chunks) != layout.pp * layout.vp:
        return (
            f"has {len(chunks)} chunks, and NeMo builds PP x VP = {layout.pp} x {layout.vp}. With too few, it silently "
            f"trains a smaller model. Set vp={len(chunks) // layout.pp}, or change the layout"
        )
    return None
