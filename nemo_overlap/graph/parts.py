"""Finds the pieces of a recipe, by type and never by position."""

from typing import Any

import fiddle as fdl
from nemo import lightning as nl

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.fields import Parts, class_of, get, has, is_a


def parts_of(recipe: Any) -> Parts | None:
    """None for anything but a Megatron model under MegatronStrategy."""
    if not isinstance(recipe, fdl.Buildable):
        return None
    trainer, model = get(recipe, "trainer"), get(recipe, "model")
    strategy, config = get(trainer, "strategy"), get(model, "config")
    if not (is_a(strategy, nl.MegatronStrategy) and has(config, "num_attention_heads")):
        return None
    optim = get(recipe, "optim") or get(model, "optim")
    return Parts(
        config=config,
        data=get(recipe, "data"),
        trainer=trainer,
        strategy=strategy,
        ddp=None if isinstance(ddp := get(strategy, "ddp"), str) else ddp,
        optimizer=get(optim, "config") or optim,
        precision=next((p for p in as_list(get(trainer, "plugins")) if is_a(p, nl.MegatronMixedPrecision)), None),
    )


def require_parts(recipe: Any) -> Parts:
    if (parts := parts_of(recipe)) is None:
        what = getattr(class_of(recipe), "__name__", "this")
        message = (
            f"Expected a run.Partial with a Megatron model and MegatronStrategy, and got {what}. Pass a NeMo recipe."
        )
        raise JobError(error("not-megatron", message))
    return parts


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def callbacks_of(recipe: Any, kind: type) -> list[Any]:
    return [callback for callback in as_list(get(get(recipe, "trainer"), "callbacks")) if is_a(callback, kind)]


def record_of(recipe: Any) -> dict[str, Any] | None:
    """What our factory or `with_overlap` noted in the callback, where it survives serialisation.

    `name` and `keys` are the factory's; `yours` lists the fields that the user has overridden since; `task` is the
    digest of the submitted task. Users store this with their jobs, so entries may be added but never changed.
    """
    records = [get(callback, "recipe") for callback in callbacks_of(recipe, CommOverlapCallback)]
    return next((record for record in records if record is not None), None)
