"""Replays Megatron's pipeline schedule: each pass starts when its rank is free and its input has been made.

A sum of each rank's work is not enough, because a long chunk also stalls the ranks on either side of it.
"""

import functools
from array import array
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

_GROUPS_REPLAYED = 3  # by then the schedule repeats itself, and each further group takes as long as the last
_CLOSE_ENOUGH = 1.01  # two bounds that are so close leave a replay nothing to decide


class Pipeline(NamedTuple):
    """The seconds of each chunk's two passes, in the order that the chunks run, and how they are scheduled."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    ranks: int
    micro_batches: int
    group: int  # micro-batches that pass one chunk before the rank turns to its next


class Ends(NamedTuple):
    """When a rank has finished its last backward pass."""

    first_rank: float
    last_rank: float


def pipeline_s(pipeline: Pipeline, deferred: int = 0, weight_gradient_s: float = 0) -> float:
    """Times the micro-batches of a step. The last rank makes the `deferred` weight gradients after its last pass."""
    whole = _ends(pipeline)
    if not deferred:
        return whole.first_rank
    lighter = _ends(_without_weight_gradient(pipeline, weight_gradient_s))
    share = deferred / pipeline.micro_batches
    first, last = (slow + share * (fast - slow) for slow, fast in zip(whole, lighter, strict=True))
    return max(first, last + deferred * weight_gradient_s)


def least_pipeline_s(pipeline: Pipeline, deferred: int = 0, weight_gradient_s: float = 0) -> float:
    """Bounds `pipeline_s` from below, for up to so many deferred gradients, and replays nothing."""
    least = _without_stalls(pipeline)
    if not deferred:
        return least
    lighter = _without_stalls(_without_weight_gradient(pipeline, weight_gradient_s))
    ranks, count = pipeline.ranks, pipeline.micro_batches
    last_work = sum(pipeline.forward[ranks - 1 :: ranks]) + sum(pipeline.backward[ranks - 1 :: ranks])
    return max(lighter, least - deferred * weight_gradient_s, sum(pipeline.forward[: ranks - 1]) + count * last_work)


def replay(pipeline: Pipeline) -> Ends:
    """Walks through every pass of the step."""
    ranks, seconds = pipeline.ranks, pipeline.forward + pipeline.backward
    free, done = [0.0] * ranks, [0.0]
    order = _order(ranks, len(pipeline.forward) // ranks, pipeline.micro_batches, pipeline.group)
    for rank, source, which in zip(*order, strict=True):
        ready, idle = done[source], free[rank]
        free[rank] = end = (ready if ready > idle else idle) + seconds[which]
        done.append(end)
    return Ends(free[0], free[-1])


def _without_weight_gradient(pipeline: Pipeline, seconds: float) -> Pipeline:
    return pipeline._replace(backward=(*pipeline.backward[:-1], pipeline.backward[-1] - seconds))


@functools.lru_cache(maxsize=64)  # the rule for deferral asks again for each limit
def _ends(pipeline: Pipeline) -> Ends:
    least, most = _without_stalls(pipeline), _at_most(pipeline)
    if most <= least * _CLOSE_ENOUGH:
        first = (least + most) / 2
        return Ends(first, first - sum(pipeline.backward[: pipeline.ranks - 1]))
    group = pipeline.group
    further = pipeline.micro_batches // group - _GROUPS_REPLAYED
    if further <= _GROUPS_REPLAYED - 1:
        return replay(pipeline)
    replayed = pipeline.micro_batches - further * group
    shorter, longer = (replay(pipeline._replace(micro_batches=count)) for count in (replayed - group, replayed))
    first = min(max(longer.first_rank + further * (longer.first_rank - shorter.first_rank), least), most)
    return Ends(first, first - (longer.first_rank - longer.last_rank))


def _without_stalls(pipeline: Pipeline) -> float:
    """Times the rank that takes longest if it never waits between its first input and its last gradient."""
    ranks, count = pipeline.ranks, pipeline.micro_batches
    passes = list(map(add, pipeline.forward, pipeline.backward))
    before = accumulate(passes[: ranks - 1], initial=0.0)
    return max(waiting + count * sum(passes[rank::ranks]) for rank, waiting in enumerate(before))


def _at_most(pipeline: Pipeline) -> float:
    forward, backward = pipeline.forward, pipeline.backward
    if len(forward) > pipeline.ranks:
        return _padded(pipeline)
    # Without interleaving, one micro-batch goes out and back, and each other one adds no more than the longest passes.
    return sum(forward) + sum(backward) + (pipeline.micro_batches - 1) * (max(forward) + max(backward))


def _padded(pipeline: Pipeline) -> float:
    """Times the step in which every chunk is as long as the longest, and only the last may be longer."""
    count, chunks = pipeline.micro_batches, len(pipeline.forward) // pipeline.ranks
    seconds = 0.0
    for passes in (pipeline.forward, pipeline.backward):
        longest = max(passes[:-1])
        seconds += (count * chunks + pipeline.ranks - 1) * longest + count * max(0.0, passes[-1] - longest)
        seconds -= longest - passes[0]  # whatever else happens, a step begins and ends in the first chunk
    return seconds


def warm_up_passes(ranks: int, chunks: int, group: int, rank: int) -> int:
    """Counts the forward passes that a rank runs before it takes turns with backward passes."""
    later = ranks - rank - 1
    return later if chunks == 1 else 2 * later + (chunks - 1) * group


@functools.lru_cache(maxsize=256)
def _order(ranks: int, chunks: int, micro_batches: int, group: int) -> list[Sequence[int]]:
    """Orders the passes so that each comes after its input.

    Returns a pass's rank, its input's place from 1, and which it is, in columns that take less memory than tuples.
    """
    stages = ranks * chunks
    turns = [
        (batch, chunk)
        for start in range(0, micro_batches, group)
        for chunk in range(chunks)
        for batch in range(start, min(start + group, micro_batches))
    ]
    # A micro-batch makes 2 x stages hops: out through the chunks, and back.
    queues = []
    for rank in range(ranks):
        forward = [(batch, chunk * ranks + rank) for batch, chunk in turns]
        backward = [(batch, stages + chunk * ranks + ranks - 1 - rank) for batch, chunk in turns]
        ahead = min(len(turns), warm_up_passes(ranks, chunks, group, rank))
        steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
        queues.append([*forward[:ahead], *steady, *backward[len(turns) - ahead :]][::-1])

    order: list[tuple[int, int, int]] = []
    hops_made, latest = [0] * micro_batches, [0] * micro_batches
    while any(queues):
        placed = len(order)
        for rank, queue in enumerate(queues):
            while queue and hops_made[queue[-1][0]] == queue[-1][1]:
                batch, hop = queue.pop()
                order.append((rank, latest[batch], hop if hop < stages else 3 * stages - 1 - hop))
                hops_made[batch], latest[batch] = hop + 1, len(order)
        assert len(order) > placed, "a rule refuses the numbers of micro-batches at which the schedule would hang"
    return [array("i", column) for column in zip(*order, strict=True)]
