"""Tunes a rehearsal on a link that is far slower than the planner is told, and holds the result against a full sweep.

This shows the mechanism on CPU ranks. It is no GPU figure. Usage: python -m benchmarks.tuning
"""

import gc
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import shaped_link
from benchmarks.overlap import RANKS, Scenario

TOLD_GBPS, TRUE_GBPS = 400, 0.02
KEYS = dict(num_gpus_per_node=RANKS, seq_length=64, global_batch_size=64, tp=1)  # TP would take half a minute a step
SCENARIO = Scenario("llama3_8b_perf", {}, KEYS, ours={}, link_gbps=TOLD_GBPS, compute_s=1.3, steps=2)
ROUNDS = 5


def every_way():
    """Lists each layout of two ranks at each micro-batch size, with each value of the settings that bear on it."""
    layouts = [
        *(dict(pp=1, bucket_size=2**power) for power in range(11, 19)),
        dict(pp=2, vp=1),
        *(dict(pp=2, vp=2, overlap_p2p_comm_warmup_flush=on) for on in (False, True)),
    ]
    return [layout | dict(micro_batch_size=2**power) for layout, power in product(layouts, range(6))]


def main():
    shaped_link.enter_private_network()
    from benchmarks.overlap_runs import recipe_of, train
    from nemo_overlap import tune

    def step_s(keys):
        return train(SCENARIO._replace(ours=keys)).step_s

    gc.freeze()
    shaped_link.shape(RANKS * TRUE_GBPS)
    with tempfile.TemporaryDirectory() as folder:
        tuning = tune(recipe_of(SCENARIO, **KEYS), minutes=30, out=Path(folder, "tuned.json"))
        print(tuning.verdict, flush=True)
        swept = []
        for keys in every_way():
            swept.append((step_s(keys), keys))
            print(f"{swept[-1][0]:.3f} s {keys}", flush=True)
        # Timed afresh: the least of many noisy values flatters itself.
        best = min(swept, key=lambda each: each[0])[1]
        variants = {"untuned": {}, "tuned": dict(tuned=Path(folder, "tuned.json")), "swept": best}
        rounds = [{name: step_s(keys) for name, keys in variants.items()} for _ in range(ROUNDS)]
        shaped_link.shape(None)
        unshaped = [step_s(variants["tuned"]) / step_s({}) for _ in range(ROUNDS)]

    def spread(ratios):
        return f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"

    print(f"CPU ranks over gloo, no GPU figure. Medians of {ROUNDS} alternating rounds (least to most).")
    print(f"tuned against untuned: {spread([each['tuned'] / each['untuned'] for each in rounds])}")
    print(f"tuned against the sweep's best, {best}: {spread([each['tuned'] / each['swept'] for each in rounds])}")
    print(f"trials: {len(tuning.trials)} against the sweep's {len(swept)}")
    print(f"tuned against untuned, once the link is no longer shaped: {spread(unshaped)}")


if __name__ == "__main__":
    main()
