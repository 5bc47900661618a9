"""Shares the layers out over a pipeline's chunks so that the output layer counts too.

The interleaved schedule goes in rounds, in which each rank runs one chunk, and a round lasts as long as its longest
chunk. So all chunks of a round get the same number of layers, and the last gets fewer by the output layer's weight.
"""

import functools
from collections.abc import Iterable, Iterator
from math import ceil, floor, inf
from typing import Any, NamedTuple

from nemo_overlap.plan.estimate.margin import LEAST_GAIN
from nemo_overlap.plan.records.layout import END_STAGES, Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.setting import Setting

_WORTH_MORE_CHUNKS = 1.003


class Split(NamedTuple):
    pace: float  # the layers' worth of time that a micro-batch adds to the step
    longest: float  # of the chunks, which sets the bubble
    layers: tuple[int, ...]

    def length(self, pp: int, micro_batches: int) -> float:
        return micro_batches * self.pace + (pp - 1) * self.longest


def may_balance(pins: Pins) -> bool:
    """Tells whether the split is left to the planner."""
    other_ways: tuple[Setting[Any], ...] = (*END_STAGES, Layout.embedding_as_layer, Layout.loss_as_layer)
    return Layout.pipeline_split not in pins and not any(pins.only(other_ways).by_name.values())


def even_pace(layers: int, pp: int, vps: Iterable[int], output: float, ends_count: bool) -> float:
    """Returns the best pace among the even splits at these VP sizes. `output` is the output layer's time in layers."""
    paces = [inf]
    for vp in vps:
        if layers % (pp * vp) == 0:
            paces.append(layers / pp + output)
        elif ends_count and (layers + 2) % (pp * vp) == 0:
            paces.append((layers + 2) / pp + max(output - 1, 0 if pp > 2 else -1))
    return min(paces)


def least_pace(layers: int, pp: int, output: float) -> float:
    """Returns the least that the busiest rank has to do, in any split of whole layers."""
    on_last = max(0, floor((layers + output) / pp - output))
    return min(max(last + output, ceil((layers - last) / (pp - 1))) for last in (on_last, on_last + 1))


def balanced_splits(
    layers: int, pp: int, vps: Iterable[int], output: float, micro_batches: int, pace_to_beat: float
) -> Iterator[Split]:
    """Yields the best split of each VP that gains on every lower one. More chunks always cost more sends."""
    shortest = inf
    for vp in vps:
        splits = [
            each for each in _splits(layers, pp, vp, round(output, 2)) if each.pace * (1 + LEAST_GAIN) <= pace_to_beat
        ]
        best = min(splits, key=lambda split: split.length(pp, micro_batches), default=None)
        if best and best.length(pp, micro_batches) * _WORTH_MORE_CHUNKS < shortest:
            shortest = best.length(pp, micro_batches)
            yield best


@functools.lru_cache(maxsize=16_384)
def _splits(layers: int, pp: int, vp: int, output: float) -> list[Split]:
    mean = (layers + output) / (pp * vp)
    heights = {floor(mean) - 1, floor(mean), ceil(mean), ceil(mean) + 1, floor(output), ceil(output)}
    splits = []
    for height in sorted(each for each in heights if each > 0):
        for last in sorted({max(0, floor(height - output)), max(0, ceil(height - output))}):
            if chunks := _filled(layers, pp, vp, [height] * (pp - 1) + [last]):
                weights = [*chunks[:-1], chunks[-1] + output]
                rounds = [max(weights[start : start + pp]) for start in range(0, pp * vp, pp)]
                busiest = max(sum(weights[rank::pp]) for rank in range(pp))  # ranks have some slack between rounds
                splits.append(Split((sum(rounds) + busiest) / 2, max(rounds), tuple(chunks)))
    return splits


def _filled(layers: int, pp: int, vp: int, last_round: list[int]) -> list[int] | None:
    """Puts the other layers into the rounds before the last. The first ranks, being fullest, get any spare room."""
    for_each_rank = max(0, ceil((layers - sum(last_round)) / pp))
    if vp == 1:
        heights = []
    else:
        height, higher = divmod(for_each_rank, vp - 1)
        heights = [height + 1] * higher + [height] * (vp - 1 - higher)
    chunks = [*(height for height in heights for _ in range(pp)), *last_round]
    spare = sum(chunks) - layers
    if not 0 <= spare < pp:
        return None
    start = chunks.index(max(chunks[::pp]))
    chunks[start : start + spare] = [count - 1 for count in chunks[start : start + spare]]
    return chunks if chunks[0] >= 0 and all(count > 0 for count in chunks[1:-1]) else None
