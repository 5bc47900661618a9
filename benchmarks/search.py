"""Time and memory of the layout search, on the CPU. Run as `python -m benchmarks.search`."""

import resource
import sys
import time
import timeit
from itertools import islice, product

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.plan.search.ranking import search
from nemo_overlap.recipes import RECIPES

HARD_TO_ADVISE = [
    dict(seq_length="64M"),
    dict(seq_length="1M", num_nodes=1),
    dict(seq_length="1M", lr=1e-4, min_lr=1e-3),
    dict(num_nodes=2, pp=4, recompute="none"),
    dict(num_nodes=13, global_batch_size=1000),
    dict(tp=3),
]


def measure(name, gpus, top):
    """Returns the best of five, in seconds, and the number of layouts. The batch grows with the GPUs."""
    recipe = RECIPES[name]
    job = Job(recipe.model, gpus // 8, 8, recipe.global_batch_size * gpus // recipe.gpus, recipe.seq_length)

    def run():
        return list(islice(search(job, Hardware(GPUS["h100"]), Request()), top))

    return min(timeit.repeat(run, number=1, repeat=5)), len(run())


def slowest_refusal():
    """Returns the seconds and the keys of the slowest among jobs that cannot run, each with its advice."""
    timed = []
    for name, gpu, keys in product(RECIPES, ("h100", "auto"), HARD_TO_ADVISE):
        job, request = describe(RECIPES[name], user_pins(keys | {"gpu": gpu}))
        start = time.perf_counter()
        if not resolve_before_launch(job, request).ok:
            timed.append((time.perf_counter() - start, f"{name} gpu={gpu} {user_pins(keys)}"))
    return len(timed), *max(timed)


def main():
    print("The slowest of {} refusals: {:.2f} s, for {}".format(*slowest_refusal()))
    times = []
    for gpus in (16_384, 163_840):
        seconds, count = measure("llama31_405b_perf", gpus, top=None)
        times.append(seconds)
        print(f"Llama 3.1 405B on {gpus} H100s, all {count} layouts: {seconds:.3f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Ten times the GPUs: {times[1] / times[0]:.2f} times as long. Peak memory: {peak / 1e6:.0f} MB")
    for name, recipe in RECIPES.items():
        (first, _), (every, count) = measure(name, recipe.gpus, top=1), measure(name, recipe.gpus, top=None)
        print(f"{name} on {recipe.gpus} H100s: the first in {first * 1e3:.0f} ms, {every / first:.0f}x for all {count}")


if __name__ == "__main__":
    main()
