"""Changes to how Megatron saves and loads an optimizer's state. They touch only the optimizer of this model."""

from functools import partial
from typing import Any

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.training.resharding import make_reshardable

_LOAD = "_set_main_param_and_optimizer_states"


def prepare(trainer: Any, plan: Plan) -> None:
    for optimizer in trainer.optimizers:
        ignore_padding_flags(optimizer)
        megatrons = get(optimizer, "mcore_optimizer")
        if get(megatrons, "chained_optimizers") and not (plan.layout.fsdp or plan.job.adapters):
            make_reshardable(megatrons, trainer)


def ignore_padding_flags(optimizer: Any) -> None:
    """Lets the precision-aware optimizer resume.

    A checkpoint marks each piece of state as padding or not. Megatron hands that mark to Transformer Engine's Adam as
    one more tensor to load, which fails.
    """
    megatrons = get(optimizer, "mcore_optimizer")
    for part in get(megatrons, "chained_optimizers", [megatrons]):
        if hasattr(part, _LOAD) and _LOAD not in vars(part):
            setattr(part, _LOAD, partial(_load_without_flag, getattr(part, _LOAD)))


def _load_without_flag(load: Any, weight: Any, state: dict[str, Any]) -> None:
    load(weight, {name: value for name, value in state.items() if name != "padding"})
