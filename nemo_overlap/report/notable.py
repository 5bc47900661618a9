"""Chooses the few ranks of many that a reader should see first."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import chain, islice

from nemo_overlap.report.breakdown import Breakdown

MOST_SHOWN = 16


def notable(ranks: list[Breakdown]) -> list[Breakdown]:
    """Of many, takes each run's slowest and most exposed rank, then each stage's slowest, then the next slowest."""
    by_compute = sorted(ranks, key=lambda each: -each.a_step(each.compute_s))
    by_exposure = sorted(ranks, key=lambda each: -each.a_step(each.exposed_s))
    in_order = chain(
        (group[0] for group in grouped(by_compute, lambda each: each.run)),
        (group[0] for group in grouped(by_exposure, lambda each: each.run)),
        (group[0] for group in grouped(by_compute, lambda each: (each.run, each.stage))),
        by_compute,
    )
    chosen = set(islice(dict.fromkeys(in_order), MOST_SHOWN))
    return [each for each in ranks if each in chosen]


def grouped(ranks: list[Breakdown], key: Callable[[Breakdown], Hashable]) -> list[list[Breakdown]]:
    groups = defaultdict(list)
    for each in ranks:
        groups[key(each)].append(each)
    return list(groups.values())
