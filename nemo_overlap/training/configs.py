"""Where NeMo keeps the configs that a setting's targets name."""

from typing import Any

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.configs import Configs


class NemoConfigs(Configs):
    """The pieces of a NeMo job, which the settings' targets name as they are."""


def live_configs(trainer: Any, model: Any) -> NemoConfigs:
    return NemoConfigs(
        config=model.config,
        optimizer=get(get(model, "optim"), "config"),
        data=get(trainer, "datamodule"),
        trainer=trainer,
        strategy=trainer.strategy,
        ddp=get(trainer.strategy, "ddp_config"),
        scheduler=get(get(model, "optim"), "lr_scheduler"),
        precision=None,  # by now it has been copied into the configs
    )


def saved_configs(model: Any) -> NemoConfigs:
    """Returns NeMo's record of a model's arguments, from which it builds every interleaved chunk but the first."""
    saved = get(model, "__io__")
    return NemoConfigs(config=get(saved, "config"), optimizer=get(get(saved, "optim"), "config"))
