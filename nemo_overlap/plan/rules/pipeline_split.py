"""Whether the layers can be shared out over the pipeline's chunks as the layout says."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.parsing.pipeline_split import EMBEDDING, EVEN, LAYER, LOSS, PREDICTION, parse_chunks
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.setting import Setting


def divisors_in_words(number: int, largest: int = 64) -> str:
    return ", ".join(str(d) for d in range(1, min(number, largest) + 1) if number % d == 0)


def split_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    ends = layout.end_stages
    ways = (layout.pipeline_split != EVEN, bool(ends), layout.embedding_as_layer or layout.loss_as_layer)
    if sum(ways) > 1:
        yield _two_ways(layout)
    elif layout.pipeline_split != EVEN:
        if rule := _broken_rule(job, layout):
            yield error("pipeline-layout", f"pipeline_split={layout.pipeline_split!r:.200} {rule}.")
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
        may_be_uneven = job.recipe and layout.pp * layout.vp <= job.model.layers
        uneven = " With pipeline_split=auto, the chunks may differ in size." if may_be_uneven else ""
        yield error(
            "layers-by-pipeline",
            f"{slots} layers{counted} must divide by PP x VP = {layout.pp} x {layout.vp} = {layout.pp * layout.vp}. "
            f"Make pp x vp one of {divisors_in_words(slots, 128)}.{uneven}",
        )


def _two_ways(layout: Layout) -> Finding:
    settings: tuple[Setting[Any], ...] = (
        Layout.pipeline_split,
        Layout.first_stage_layers,
        Layout.last_stage_layers,
        Layout.embedding_as_layer,
        Layout.loss_as_layer,
    )
    fields = ", ".join(setting.targets[0].field for setting in settings if setting.of(layout) != setting.default)
    message = (
        f"trainer.strategy has {fields}. Megatron takes one way to split the layers: a layout, the sizes of the end "
        "stages, or the account_for flags. Unset the others."
    )
    return error("pipeline-layout", message)


def _broken_rule(job: Job, layout: Layout) -> str | None:
    chunks = parse_chunks(layout.pipeline_split)
    letters, layers, predictions = "".join(chunks), job.model.layers, job.model.prediction_layers
    if letters != EMBEDDING + LAYER * layers + PREDICTION * predictions + LOSS:
        parts = f"{layers} layers" + (f", {predictions} of multi-token prediction" if predictions else "")
        return f"has {letters.count(LAYER)} layers. It must hold the embedding, {parts} and the loss, in that order"
    if chunks[-1].count(PREDICTION) != predictions:
        return "must have multi-token prediction in its last chunk, with the loss"
    if layout.pp == 1:
        return (
            f"needs a pipeline, and PP is 1. PP x VP must be its {len(chunks)} chunks, with a PP above 1 that divides "
            f"the {layout.gpus} GPUs. Change pp, vp or the layout"
        )
    if len(chunks) % layout.pp:
        return f"has {len(chunks)} chunks, which must divide by PP {layout.pp}. Change the layout or pp"
    if len(chunks) != layout.pp * layout.vp:
        return (
            f"has {len(chunks)} chunks, and NeMo builds PP x VP = {layout.pp} x {layout.vp}. With too few, it silently "
            f"trains a smaller model. Set vp={len(chunks) // layout.pp}, or change the layout"
        )
    return None
