"""Trains on two CPU ranks with stock NeMo's settings and with ours, in turns.

This shows the mechanism. It is no GPU figure. Usage: python -m benchmarks.overlap [SCENARIO ...]
"""

import argparse
import gc
import json
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import shaped_link

RANKS = 2
SWEPT_SIZES = [2**power for power in range(14, 19)]
NO_OVERLAP = dict(overlap_grad_reduce=False, overlap_param_gather=False, overlap_p2p_comm=False)


class Scenario(NamedTuple):
    recipe: str
    model: dict
    keys: dict  # of both sides
    ours: dict  # the keys that only we have
    link_gbps: float | None  # for each rank
    compute_s: float | None  # a rank's mean in a step, if it is replaced by sleeps
    steps: int = 2  # measured in each run

    @property
    def has_buckets(self):
        return not self.ours


def _shape(layers, hidden, **others):
    return dict(num_layers=layers, hidden_size=hidden, ffn_hidden_size=3 * hidden, kv_channels=hidden // 8, **others)


def _layout(samples, pp, micro_batches, **others):
    batch = dict(micro_batch_size=samples, global_batch_size=samples * micro_batches * RANKS // pp)
    return dict(num_gpus_per_node=RANKS, pp=pp, seq_length=64, **batch, **others)


def _data_parallel(model, mbps, samples, compute_s=None):
    return Scenario("llama3_8b_perf", model, _layout(samples, 1, 1), {}, mbps / 1000, compute_s, steps=3)


SMALL, LARGE = _shape(4, 128), _shape(8, 192)
# The sleeps and the batches aim at communication that takes 30% to 50% of a step without overlap.
SCENARIOS = {
    "pipeline": Scenario(
        "llama3_8b_perf",
        _shape(8, 64, vocab_size=3072),  # the output layer has the weights of four layers
        _layout(1, 2, 8),
        ours=dict(pipeline_split="auto"),
        link_gbps=None,
        compute_s=4,
    ),
    "experts": Scenario(
        "mixtral_8x7b_perf",
        dict(num_layers=3),
        _layout(2, 1, 6, ep=2, token_dropping=True),
        ours=dict(ep_overlap=True, bucket_size=2**27),  # NeMo's bucket, so that only the one lever differs
        link_gbps=0.008,
        compute_s=4,
    ),
    "dp-small": _data_parallel(SMALL, 50, 1, compute_s=1.3),
    "dp-large": _data_parallel(LARGE, 100, 1, compute_s=2.8),
    "dp-small-500": _data_parallel(SMALL, 500, 8),
    "dp-large-500": _data_parallel(LARGE, 500, 16),
}


def measure(scenario, rounds, sweeps):
    from benchmarks.overlap_runs import train  # loads NeMo, once for all runs

    gc.freeze()  # or each forked rank copies NeMo's pages during its first collection

    def alternate(variants):
        runs, names = {name: [] for name in variants}, list(variants)
        for turn in range(rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                shaped = scenario.link_gbps and name != "floor"
                shaped_link.shape(RANKS * scenario.link_gbps if shaped else None)  # the ranks share it
                runs[name].append(train(scenario, variants[name]))
        return runs

    variants, sweep = {"stock": {}, "ours": None, "again": {}}, {}
    if scenario.link_gbps:
        variants |= {"off": NO_OVERLAP, "floor": NO_OVERLAP} if scenario.has_buckets else {"floor": {}}
    if sweeps and scenario.has_buckets:
        swept = alternate({size: {"bucket_size": size} for size in SWEPT_SIZES})
        sweep = {size: median(run.step_s for run in runs) for size, runs in swept.items()}
        # Timed afresh below: the least of several noisy values flatters itself.
        variants["swept"] = {"bucket_size": min(sweep, key=sweep.get)}
    runs = alternate(variants)
    reference = runs["stock"][0].losses
    losses = [pair for each in runs.values() for run in each for pair in zip(run.losses, reference, strict=True)]
    return {
        "step_s": {name: [run.step_s for run in each] for name, each in runs.items()},
        "settings": {name: each[0].settings for name, each in runs.items()},
        "sweep_s": sweep,
        "loss_difference": max(abs(loss / expected - 1) for loss, expected in losses),
    }


def _with_spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def describe(name, result):
    """Each ratio is taken within a round, whose runs follow each other."""
    times, compute = result["step_s"], "replaced by sleeps" if SCENARIOS[name].compute_s else "real"
    lines = [f"{name}: compute is {compute}; losses differ by {result['loss_difference']:.0e} at most"]
    for variant, seconds in times.items():
        ratios = [own / stock for own, stock in zip(seconds, times["stock"], strict=True)]
        figures = f"{median(seconds) * 1e3:6.0f} ms, {_with_spread(ratios, '.3f')} of stock"
        lines.append(f"  {variant:<6}{figures}  {result['settings'][variant]}")
    if sweep := result["sweep_s"]:
        lines.append("  sweep: " + ", ".join(f"{size // 1024}k {took * 1e3:.0f}" for size, took in sweep.items()))
    if "floor" in times:
        rounds = list(zip(times.get("off", times["stock"]), times["ours"], times["floor"], strict=True))
        share = _with_spread([1 - floor / off for off, _, floor in rounds], ".0%")
        hidden = _with_spread([(off - ours) / (off - floor) for off, ours, floor in rounds], ".0%")
        lines.append(f"  communication is {share} of a step without overlap, and we hide {hidden}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each variant (default: 5)")
    parser.add_argument("--sweep", action="store_true", help="also try NeMo's callback with five bucket sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's time here")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"{', '.join(sorted(unknown))} is no scenario. Choose from {', '.join(SCENARIOS)}.")
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} must be 1 or more.")
    shaped_link.enter_private_network()

    print(f"CPU ranks over gloo, no GPU figure. Medians of {arguments.rounds} rounds (least to most).")
    results = {}
    for name in arguments.scenarios or SCENARIOS:
        results[name] = measure(SCENARIOS[name], arguments.rounds, arguments.sweep)
        print(describe(name, results[name]), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    if any(result["loss_difference"] > 1e-5 for result in results.values()):
        sys.exit("The variants did not train alike, so their times cannot be compared.")


if __name__ == "__main__":
    main()
