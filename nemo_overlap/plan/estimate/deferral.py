"""What deferring the embedding's weight gradient costs and gains, for each limit on the micro-batches."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.kernels import with_rates
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.margin import Cost
from nemo_overlap.plan.estimate.memory import estimate_memory, keeps_margin
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.step_time import step_from_layer
from nemo_overlap.plan.records.estimate import Memory
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

SMALLEST_LIMIT = 2  # Megatron's drain crashes with 1


@dataclass(frozen=True)
class DeferralCosts:
    """A limit of 0 stands for no deferral here. A higher limit never takes less memory."""

    job: Job
    gpu: Gpu
    layout: Layout
    others: Overlaps
    _peaks: dict[int, Memory] = field(default_factory=dict)
    _times: dict[int, float] = field(default_factory=dict)

    def at(self, limit: int) -> Cost:
        return Cost(self._step_s(limit), self._memory(limit).total_gib)

    def largest_that_fits(self, most: int) -> int:
        """Finds the largest limit that keeps the job's margin, or at least does not raise the peak."""
        fitting = _largest(most, lambda limit: keeps_margin(self.job, self.gpu, self._memory(limit)))
        return fitting or self.largest_that_is_free(most)

    def largest_that_is_free(self, most: int) -> int:
        """Finds the largest limit at which the last stage still holds no more than the fullest one did."""
        without = self._memory(0).total_gib
        return _largest(most, lambda limit: self._memory(limit).total_gib <= without)

    def largest_that_helps(self, most: int) -> int:
        """Finds the limit beyond which the drain outlasts the flush, on a last stage that is not the slowest."""
        return _largest(most, lambda limit: self._step_s(limit) <= self._step_s(limit - 1) * (1 + 1e-9))

    def smallest_as_fast_as(self, most: int) -> int:
        """Finds the limit from which the pipeline's flush has no idle time left to fill."""
        best_s = self._step_s(most)
        return max(SMALLEST_LIMIT, _largest(most, lambda limit: self._step_s(limit - 1) > best_s))

    @cached_property
    def _layer(self) -> LayerTime:
        return layer_time(self.job, with_rates(self.gpu), self.layout, self.others.tp, FITTED, self.others.context)

    def _memory(self, limit: int) -> Memory:
        if (deferred := min(limit, self.layout.micro_batches(self.job))) not in self._peaks:
            overlaps = replace(self.others, deferred_micro_batches=deferred)
            self._peaks[deferred] = estimate_memory(self.job, self.gpu, self.layout, overlaps)
        return self._peaks[deferred]

    def _step_s(self, limit: int) -> float:
        if (deferred := min(limit, self.layout.micro_batches(self.job))) not in self._times:
            overlaps, rated = replace(self.others, deferred_micro_batches=deferred), with_rates(self.gpu)
            self._times[deferred] = step_from_layer(self.job, rated, self.layout, overlaps, self._layer).step_s
        return self._times[deferred]


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """Finds the largest limit for which something holds that is true of all lower ones too; 0 if there is none."""
    if holds(most):
        return most
    limits = range(SMALLEST_LIMIT, most)
    count = bisect_left(limits, True, key=lambda limit: not holds(limit))
    return limits[count - 1] if count else 0
