"""The schedule that NeMo has no module for."""

from typing import Any

from nemo.core.optim.lr_scheduler import PolynomialHoldDecayAnnealing
from nemo.lightning.pytorch.optim import LRSchedulerModule


class WarmupStableDecay(LRSchedulerModule):
    """Warms up, holds the peak rate, and falls in a straight line to `min_lr` in the last tenth of the run.

    NeMo's own module for this shape takes the warm-up as a share of the run, so it would grow as a run is extended.
    Saved jobs name this class.
    """

    def __init__(self, warmup_steps: int, min_lr: float, max_steps: int = 10) -> None:
        super().__init__()
        self.warmup_steps = warmup_steps
        self.min_lr = min_lr
        self.max_steps = max_steps  # NeMo's strategy overwrites it with the trainer's

    def scheduler(self, model: Any, optimizer: Any) -> dict[str, Any]:
        decay_steps = max(1, self.max_steps // 10)
        scheduler = PolynomialHoldDecayAnnealing(
            optimizer,
            max_steps=self.max_steps,
            warmup_steps=self.warmup_steps,
            hold_steps=max(0, self.max_steps - decay_steps - self.warmup_steps),
            min_lr=self.min_lr,
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
