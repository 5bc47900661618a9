"""Sets of moments, as sorted lists of intervals that do not touch."""

from bisect import bisect_left
from collections.abc import Iterable

Interval = tuple[float, float]


def union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for interval in sorted(intervals):
        if not merged or interval[0] > merged[-1][1]:
            merged.append(interval)
        elif interval[1] > merged[-1][1]:
            merged[-1] = merged[-1][0], interval[1]
    return merged


def length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in intervals)


def without(kept: list[Interval], removed: list[Interval]) -> list[Interval]:
    left = []
    for start, end in kept:
        index = max(0, bisect_left(removed, (start,)) - 1)
        while start < end and index < len(removed) and removed[index][0] < end:
            cut_start, cut_end = removed[index]
            if cut_start > start:
                left.append((start, cut_start))
            start = max(start, cut_end)
            index += 1
        if start < end:
            left.append((start, end))
    return left
