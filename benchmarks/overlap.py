"""Trains on two CPU ranks over a slow link: without overlap, with NeMo's callback and with ours.

This shows the mechanism. It is no GPU figure. Usage: python -m benchmarks.overlap [SCENARIO ...]
"""

import argparse
import gc
import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import shaped_link

RANKS = 2
SWEEP_ROUNDS = 3
SWEPT_SIZES = [2**power for power in range(15, 20)]


class Scenario(NamedTuple):
    link_gbps: float  # for each rank
    model: dict
    keys: dict
    steps: int  # measured in each run

    @property
    def has_buckets(self):
        return self.keys["pp"] == 1


def _llama(layers, hidden):
    return dict(num_layers=layers, hidden_size=hidden, ffn_hidden_size=3 * hidden, kv_channels=hidden // 8)


def _layout(samples, pp, micro_batches):
    batch = dict(micro_batch_size=samples, global_batch_size=samples * micro_batches * RANKS // pp)
    return dict(num_gpus_per_node=RANKS, pp=pp, vp=pp, seq_length=64, **batch)


MODELS = {"small": _llama(4, 128), "large": _llama(8, 192)}
LAYOUTS = {"dp": partial(_layout, pp=1, micro_batches=1), "pp": partial(_layout, pp=2, micro_batches=8)}
STEPS = {"small": 9, "large": 3}  # short steps are noisier, and cheaper
# The batches aim at communication that takes 30% to 50% of a step without overlap; the share depends on the CPU.
SCENARIOS = {
    f"{kind}-{size}-{mbps}": Scenario(mbps / 1000, MODELS[size], LAYOUTS[kind](samples), STEPS[size])
    for kind, size, mbps, samples in (
        ("dp", "small", 1000, 5),
        ("dp", "small", 500, 8),
        ("dp", "large", 1000, 8),
        ("dp", "large", 500, 16),
        *(("pp", size, mbps, 2) for size in MODELS for mbps in (100, 50)),
    )
}


def measure(scenario, rounds):
    from benchmarks.overlap_runs import NO_OVERLAP, train  # loads NeMo, once for all runs

    gc.freeze()  # or each forked rank copies NeMo's pages during its first collection

    def alternate(variants, rounds):
        runs, names = {name: [] for name in variants}, list(variants)
        for turn in range(rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                shaped_link.shape(None if name == "floor" else RANKS * scenario.link_gbps)  # the ranks share it
                runs[name].append(train(scenario, variants[name]))
        return runs

    variants, sweep = {"off": NO_OVERLAP, "stock": {}, "ours": None, "floor": NO_OVERLAP}, {}
    if scenario.has_buckets:
        swept = alternate({size: {"bucket_size": size} for size in SWEPT_SIZES}, SWEEP_ROUNDS)
        sweep = {size: statistics.median(run.step_s for run in runs) for size, runs in swept.items()}
        # Timed afresh below: the least of several noisy values flatters itself.
        variants["swept"] = {"bucket_size": min(sweep, key=sweep.get)}
    runs = alternate(variants, rounds)
    reference = runs["off"][0].losses
    losses = [pair for each in runs.values() for run in each for pair in zip(run.losses, reference, strict=True)]
    return {
        "step_s": {name: [run.step_s for run in each] for name, each in runs.items()},
        "bucket_size": {name: each[0].bucket_size for name, each in runs.items()},
        "sweep_s": sweep,
        "loss_difference": max(abs(loss / expected - 1) for loss, expected in losses),
    }


def describe(name, result):
    median = {variant: statistics.median(times) for variant, times in result["step_s"].items()}
    communication = median["off"] - median["floor"]
    lines = [f"{name}: communication is {communication / median['off']:.0%} of a step without overlap"]
    for variant in filter(median.__contains__, ("off", "stock", "swept", "ours", "floor")):
        times, bucket = result["step_s"][variant], result["bucket_size"][variant]
        spread = f"{min(times) * 1e3:.0f}-{max(times) * 1e3:.0f}"
        lines.append(
            f"  {variant:<6}{median[variant] * 1e3:6.0f} ms ({spread}){f'  bucket {bucket}' if bucket else ''}"
        )
    if sweep := result["sweep_s"]:
        lines.append("  sweep: " + ", ".join(f"{size // 1024}k {took * 1e3:.0f}" for size, took in sweep.items()))
    ratios = [f"ours/{other} {median['ours'] / median[other]:.2f}" for other in ("stock", "swept") if other in median]
    hidden = (median["off"] - median["ours"]) / communication
    lines.append(
        f"  {', '.join(ratios)}, hidden {hidden:.0%}, losses differ by {result['loss_difference']:.0e} at most"
    )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each variant (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's time here")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"{', '.join(sorted(unknown))} is no scenario. Choose from {', '.join(SCENARIOS)}.")
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} must be 1 or more.")

    shaped_link.enter_private_network()
    print(f"CPU ranks over gloo, no GPU figure. Median step of {arguments.rounds} alternating runs (least-most).")
    results = {}
    for name in arguments.scenarios or SCENARIOS:
        results[name] = measure(SCENARIOS[name], arguments.rounds)
        print(describe(name, results[name]), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    if any(result["loss_difference"] > 1e-5 for result in results.values()):
        sys.exit("The variants did not train alike, so their times cannot be compared.")


if __name__ == "__main__":
    main()
