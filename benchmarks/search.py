"""Time and memory of the layout search, on the CPU. Run as `python -m benchmarks.search`."""

import resource
import sys
import timeit
from itertools import islice

from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.search.ranking import search
from nemo_overlap.recipes import RECIPES


def measure(name, gpus, top):
    """Returns the best of five, in seconds, and the number of layouts. The batch grows with the GPUs."""
    recipe = RECIPES[name]
    job = Job(recipe.model, gpus // 8, 8, recipe.global_batch_size * gpus // recipe.gpus, recipe.seq_length)

    def run():
        return list(islice(search(job, Hardware(GPUS["h100"]), Request()), top))

    return min(timeit.repeat(run, number=1, repeat=5)), len(run())


def main():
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
