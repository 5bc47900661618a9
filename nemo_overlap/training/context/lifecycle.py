"""Applies a plan's context parallelism to a model that is about to be built, and takes it back afterwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import fiddle as fdl

from nemo_overlap.plan.plan import Plan
from nemo_overlap.training.context import groups
from nemo_overlap.training.context.spec import WithContextAttention
from nemo_overlap.training.fields import Parts, get, passed

_undo_live: list[Callable[[], None]] = []
_undo_saved: list[Callable[[], None]] = []


def prepare(plan: Plan, parts: Parts, model: Any) -> None:
    """Collective over all ranks, after Megatron has made its groups and before the model is built."""
    destroy()  # a stage that failed had no teardown
    context = plan.context
    if context.size == 1:
        return
    groups.create(context, plan.layout.tp, get(parts.strategy, "nccl_communicator_config_path"))
    if plan.layout.cuda_graphs:
        groups.keep_until_exit()

    values: dict[str, Any] = {
        "cp_comm_type": context.comm_type,
        "hierarchical_context_parallel_sizes": [context.ulysses, context.ring] if context.hierarchical else None,
    }
    if context.own_attention:
        values["transformer_layer_spec"] = WithContextAttention.around(parts.config)
    saved = get(get(model, "__io__"), "config")  # NeMo builds every interleaved chunk but the first from this
    for name, value in values.items():
        _undo_live.append(_write(parts.config, name, value))
        if saved is not None:
            _undo_saved.append(_write(saved, name, value))


def keep_out_of_checkpoints() -> None:
    """Once the chunks are built. A saved model would otherwise need this package, or attend wrongly without it."""
    while _undo_saved:
        _undo_saved.pop()()


def destroy() -> None:
    """Frees the groups, and restores the configs: the next stage must not take our values for the user's."""
    keep_out_of_checkpoints()
    while _undo_live:
        _undo_live.pop()()
    groups.destroy()


def _write(config: Any, name: str, value: Any) -> Callable[[], None]:
    """Returns what undoes it."""
    if isinstance(config, fdl.Buildable) and name not in passed(config):
        undo = partial(delattr, config, name)
    else:
        undo = partial(setattr, config, name, getattr(config, name))
    setattr(config, name, value)
    return undo
