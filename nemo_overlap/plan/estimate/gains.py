"""What an overlap would gain that NVIDIA's recipes leave off, and whether that is enough to turn it on."""

from dataclasses import dataclass
from functools import cached_property

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.step_time import exposed_sends_s, step_from_layer
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

WORTH_TURNING_ON = 0.05  # just over the time model's median error on dense models


@dataclass(frozen=True)
class Gains:
    """For a job that has an estimate of its step."""

    job: Job
    gpu: Gpu
    layout: Layout
    overlaps: Overlaps  # as decided so far
    known_layer: LayerTime | None = None

    def verdict(self, changed: Overlaps, purpose: str) -> tuple[bool, str]:
        """Says whether to take the changed overlaps, and why."""
        if self._most_gained(changed) >= WORTH_TURNING_ON:
            gain = self._step_s(self.overlaps) / self._step_s(changed) - 1
            if gain >= WORTH_TURNING_ON:
                return True, f"{purpose} The predicted gain is {gain:.0%}."
        return False, f"Off unless asked for: the predicted gain is under {WORTH_TURNING_ON:.0%}."

    @cached_property
    def _layer(self) -> LayerTime:
        overlaps = self.overlaps
        return self.known_layer or layer_time(self.job, self.gpu, self.layout, overlaps.tp, FITTED, overlaps.context)

    def _step_s(self, overlaps: Overlaps) -> float:
        return step_from_layer(self.job, self.gpu, self.layout, overlaps, self._layer).step_s

    def _most_gained(self, changed: Overlaps) -> float:
        """Bounds the gain from above, which spares a search two estimates for most of its layouts."""
        job, layout, layer = self.job, self.layout, self._layer
        if changed.ep != self.overlaps.ep:
            return layer.hidden_by_ep_overlap / (layer.whole - layer.hidden_by_ep_overlap)
        stage_s = job.model.layers / layout.pp * (layer.whole - layer.hidden_by_ep_overlap)
        return exposed_sends_s(job, self.gpu, layout) / (max(1, layout.micro_batches(job)) * stage_s)
