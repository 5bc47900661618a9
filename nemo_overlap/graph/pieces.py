"""Finds the pieces of a recipe, by type and never by position."""

from typing import Any

import fiddle as fdl
from nemo import lightning as nl

from nemo_overlap.mcore.access import class_of, get, has, is_a
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.recipe_note import RecipeNote


def configs_of(graph: Any) -> NemoConfigs | None:
    """Finds the configs. Returns None for anything but a Megatron model under MegatronStrategy."""
    if not isinstance(graph, fdl.Buildable):
        return None
    trainer, model = get(graph, "trainer"), get(graph, "model")
    strategy, config = get(trainer, "strategy"), get(model, "config")
    if not (is_a(strategy, nl.MegatronStrategy) and has(config, "num_attention_heads")):
        return None
    optim, ddp = get(graph, "optim") or get(model, "optim"), get(strategy, "ddp")
    return NemoConfigs(
        config=config,
        data=get(graph, "data"),
        trainer=trainer,
        strategy=strategy,
        ddp=None if isinstance(ddp, str) else ddp,
        optimizer=get(optim, "config") or optim,
        scheduler=get(optim, "lr_scheduler"),
        precision=next((p for p in as_list(get(trainer, "plugins")) if is_a(p, nl.MegatronMixedPrecision)), None),
    )


def require_configs(graph: Any) -> NemoConfigs:
    if (parts := configs_of(graph)) is None:
        what = getattr(class_of(graph), "__name__", "this")
        message = (
            f"Expected a run.Partial with a Megatron model and MegatronStrategy, and got {what}. Pass a NeMo recipe."
        )
        raise JobError(error("not-megatron", message))
    return parts


def adapters_of(graph: Any) -> Any:
    return get(graph, "peft") or get(graph, "model_transform")


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def callbacks_of(graph: Any, kind: type) -> list[Any]:
    return [callback for callback in as_list(get(get(graph, "trainer"), "callbacks")) if is_a(callback, kind)]


def has_note(graph: Any) -> bool:
    """Tells whether the recipe comes from one of our factories, or has been through `with_overlap`."""
    return _noting_callback(graph) is not None


def note_of(graph: Any) -> RecipeNote:
    return RecipeNote.from_dict(get(_noting_callback(graph), "recipe", {}))


def write_note(graph: Any, note: RecipeNote) -> None:
    _noting_callback(graph).recipe = note.to_dict()


def _noting_callback(graph: Any) -> Any:
    return next((each for each in callbacks_of(graph, CommOverlapCallback) if get(each, "recipe") is not None), None)
