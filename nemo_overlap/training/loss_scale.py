"""Scales the loss in fp16. Megatron's optimizer divides each gradient by a scale that NeMo never multiplies in."""

from typing import Any

from megatron.core.utils import get_model_config


def connect_loss_scale(trainer: Any) -> None:
    """Gives the pipeline schedule the optimizer's scale, as Megatron's own training loop does."""
    scale_loss = trainer.optimizers[0].mcore_optimizer.scale_loss
    for chunk in trainer.strategy.megatron_parallel:
        get_model_config(chunk).grad_scale_func = scale_loss
