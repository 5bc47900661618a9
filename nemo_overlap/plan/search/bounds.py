"""Cheap lower bounds on the step time of the layouts that share their sizes inside a layer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, inf

from nemo_overlap.plan.estimate.activations import chunks_in_flight, layer_bytes
from nemo_overlap.plan.estimate.fitted import FITTED
from nemo_overlap.plan.estimate.layer_time import LayerTime, layer_time
from nemo_overlap.plan.estimate.margin import is_small_gain
from nemo_overlap.plan.estimate.memory import room_for_layers
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.estimate.step_time import straggling
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.search.balance import even_pace, least_pace
from nemo_overlap.plan.search.savers import selective_choices


def output_weight(job: Job, layer: LayerTime) -> float:
    """Returns the time of all that follows the last layer, in layers."""
    return layer.output_layer / layer.whole + job.model.prediction_layers


@dataclass(frozen=True)
class Bounds:
    """No bound is given for a pipeline that cannot fit. A bound counts the least recompute that memory demands."""

    job: Job
    gpu: Gpu
    layout: Layout
    overlaps: Overlaps
    defers: bool  # the output layer's weight gradient may be deferred
    stated: bool  # the user has said what the stages hold
    ends_count: bool  # the embedding and the loss may each take a layer's place
    _selective_s: dict[Layout, float] = field(default_factory=dict)

    @cached_property
    def layer(self) -> LayerTime:
        return self._timed(self.layout)

    def of_even_splits(self, pp: int, vps: list[int], micro_batches: int) -> Iterator[tuple[int, float]]:
        job, layer = self.job, self.layer
        fewest, mean = job.model.layers // pp - self.ends_count, job.model.layers / pp  # the first on the first stage
        room = self._room(pp, fewest) if vps else 0
        for vp in vps if room > 0 else ():
            if vp > 1 and micro_batches < pp:
                return
            held, again_s = room / chunks_in_flight(job, micro_batches, pp, vp, 0), 0.0
            if (excess := fewest / vp - held) > 0:
                again_s = self._recompute_s(held * vp / fewest, ceil(excess) * vp * pp / (job.model.layers + 2))
            bubble = 0 if self.stated else (pp - 1) * mean * (layer.whole + again_s) / vp
            if self.defers:  # they fill the flush, which is the backward share of the bubble
                fill = min(bubble, (pp - 1) * mean * layer.forward / vp)
                bubble = max(bubble - micro_batches * layer.output_weight_gradient, fill)
            hidden_s = layer.hidden_by_ep_overlap if pp == 1 or vp > 1 else 0
            each_s = mean * (layer.whole + again_s - hidden_s) + layer.output_layer / pp
            yield vp, self._with_stragglers(micro_batches * each_s + bubble)

    def of_a_balanced_split(self, pp: int, even_vps: list[int], micro_batches: int) -> Iterator[float]:
        """Yields nothing where an even split is about as fast as any."""
        layers, layer, output = self.job.model.layers, self.layer, output_weight(self.job, self.layer)
        pace, fewest = least_pace(layers, pp, output), layers // pp - 1
        if is_small_gain(pace, even_pace(layers, pp, even_vps, output, self.ends_count)):
            return
        if (room := self._room(pp, fewest)) > 0:
            held = room / min(pp, micro_batches)
            again_s = self._recompute_s(held / fewest, (fewest - held) * pp / layers) if held < fewest else 0
            further_s = layers / pp * again_s - pace * layer.hidden_by_ep_overlap
            mean_s = (layers * layer.whole + layer.output_layer) / pp
            busiest_s = pace * layer.whole - (layer.output_weight_gradient if self.defers else 0)
            # On average a rank waits for half the chunks before it, and all but the first have a layer.
            wait_s = (pp - 1) * (pp - 2) / (2 * pp) * (layer.forward if self.defers else layer.whole)
            seconds = max(micro_batches * mean_s + wait_s, micro_batches * busiest_s)
            yield self._with_stragglers(seconds + micro_batches * further_s)

    def _room(self, pp: int, layers: int) -> float:
        """Without a pipeline, FSDP and offload make room too. Megatron's own layers keep less with any recompute."""
        if pp == 1 or self.stated or not self.job.te_layers or layers <= 0:
            return inf
        return room_for_layers(self.job, self.gpu, self.layout, pp, layers, self.overlaps.context)

    def _recompute_s(self, kept_share: float, recomputed_share: float) -> float:
        """Times what a layer repeats, to keep only that share of its activations: in part, or some layers in full."""
        in_full_s = min(1, recomputed_share) * self.layer.forward
        if cheapest := next((layout for layout, share in self._selective if share <= kept_share), None):
            if cheapest not in self._selective_s:
                self._selective_s[cheapest] = max(0, self._timed(cheapest).whole - self.layer.whole)
            return min(in_full_s, self._selective_s[cheapest])
        return in_full_s

    @cached_property
    def _selective(self) -> list[tuple[Layout, float]]:
        job, context = self.job, self.overlaps.context
        modules, whole = selective_choices(job, self.layout), layer_bytes(job, self.layout, context)
        layouts = (replace(self.layout, recompute="selective", recompute_modules=each) for each in modules)
        return [(layout, layer_bytes(job, layout, context) / whole) for layout in layouts]

    def _timed(self, layout: Layout) -> LayerTime:
        return layer_time(self.job, self.gpu, layout, self.overlaps.tp, FITTED, self.overlaps.context)

    def _with_stragglers(self, seconds: float) -> float:
        return seconds * (1 + straggling(self.job, FITTED))
