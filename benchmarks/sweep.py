"""Preflights every published variant, and every recipe's default on every GPU family. `make sweep` runs it.

It also holds the estimate of memory against the traced peaks, and with --write stores those for the tests.
"""

import argparse
import csv
import math
import queue
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.job import Job, Variant
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.search.layout_keys import layout_keys
from nemo_overlap.preflighting.order import Named
from nemo_overlap.preflighting.result import Preflight
from nemo_overlap.preflighting.worker import Worker
from nemo_overlap.recipes import RECIPES

TRACES = Path(__file__).with_name("data") / "traced_peaks.csv"
# One GPU for each compute capability, with and without NVLink between nodes.
FAMILIES = ("a100", "l40s", "h100", "b200", "gb200", "b300", "gb300", "rtx-pro-6000")
REAL_DATA = {"data_path": "/data/web", "tokenizer": "tokenizer.model", "dir": "/runs"}
MEDIAN_BOUND, WORST_BOUND = 0.02, 0.06
_SAME_LAYOUTS = ("llama31_8b_perf", "llama31_70b_perf")  # as Llama 3's


def jobs() -> Iterator[Named]:
    for name, recipe in RECIPES.items():
        published = [] if name in _SAME_LAYOUTS else [_keys_of(recipe, variant) for variant in recipe.variants]
        defaults = [{"gpu": gpu} for gpu in FAMILIES]
        different = [keys for keys in defaults if all(_job(recipe, keys) != _job(recipe, each) for each in published)]
        yield from (Named(name, keys) for keys in (*published, *different, {"gpu": "h100", **REAL_DATA}))


def _keys_of(recipe: Recipe, variant: Variant) -> dict[str, Any]:
    keys = {
        "gpu": variant.gpu,
        "precision": variant.precision,
        "num_nodes": math.ceil(variant.gpus / GPUS[variant.gpu].gpus_per_node),
        "global_batch_size": variant.global_batch_size,
    }
    return keys | ({"token_dropping": True} if recipe.model.experts else {})


def _job(recipe: Recipe, keys: dict[str, Any]) -> Job:
    """Describes the job, without what says only how it was asked for."""
    return replace(describe(recipe, user_pins(keys))[0], samples_per_gpu=None)


def words(keys: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in keys.items())


def run_all(chosen: list[Named], workers: int) -> list[tuple[Named, Preflight]]:
    waiting: queue.SimpleQueue[Named | None] = queue.SimpleQueue()
    for job in (*chosen, *[None] * workers):
        waiting.put(job)
    done = []

    def work() -> None:
        with Worker() as worker:
            for job in iter(waiting.get, None):
                result = worker.run(job)
                done.append((job, result))
                peaks = [f"{rank.peak_memory_gib:.1f}/{rank.estimated_memory_gib:.1f}" for rank in result.ranks]
                lines = [f"{result.verdict:9} {job.recipe} {words(job.keys)}: {result.plan.layout}  {' '.join(peaks)}"]
                print(*lines, *(f"    {finding}" for finding in result.findings if not result.ok), sep="\n", flush=True)

    threads = [threading.Thread(target=work) for _ in range(workers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(done, key=lambda pair: chosen.index(pair[0]))


def trace_rows(job: Named, result: Preflight) -> Iterator[dict[str, Any]]:
    """Yields each peak with the keys that pin its plan, so that it stays comparable when the planner changes."""
    plan = result.plan
    pins = dict(layout_keys(plan.layout).by_name)
    pins |= {key: plan.settings[key] for key in ("defer_embedding_wgrad_compute", "wgrad_deferral_limit", "ep_overlap")}
    pins |= {"ulysses": plan.context.ulysses, "keep_fp8_transpose_cache": plan.layout.keep_fp8_transpose_cache}
    for rank in result.ranks:
        peak = f"{rank.peak_memory_gib:.2f}"
        yield {"recipe": job.recipe, "keys": words(job.keys | pins), "stage": rank.stage, "peak_gib": peak}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only the jobs whose line has all these words, such as gpu=b200")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--write", action="store_true", help=f"store the peaks in {TRACES.name}")
    arguments = parser.parse_args()
    chosen = [job for job in jobs() if set(arguments.filters) <= {job.recipe, *words(job.keys).split()}]
    results = run_all(chosen, arguments.workers)

    ranks = [rank for _, result in results for rank in result.ranks]
    misses = [abs(rank.estimated_memory_gib / rank.peak_memory_gib - 1) for rank in ranks if rank.estimated_memory_gib]
    passed = sum(result.ok for _, result in results)
    print(f"{passed} of {len(chosen)} jobs passed.")
    if misses:
        print(f"Memory, {len(misses)} traced peaks: median {median(misses):.1%}, worst {max(misses):.1%}")
    if arguments.write:
        with TRACES.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["recipe", "keys", "stage", "peak_gib"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for pair in results for row in trace_rows(*pair))
    close_enough = not misses or (median(misses) <= MEDIAN_BOUND and max(misses) <= WORST_BOUND)
    return 0 if passed == len(chosen) > 0 and close_enough else 1


if __name__ == "__main__":
    sys.exit(main())
