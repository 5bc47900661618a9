"""Holds the planner's replay against Megatron's real schedule, on four CPU ranks whose layers sleep."""

import gc
import sys

from benchmarks.overlap import Scenario
from benchmarks.overlap_runs import train
from nemo_overlap.plan.estimate.replay import Pipeline, pipeline_s
from nemo_overlap.plan.parsing.pipeline_split import layers_of_chunks

BOUND = 0.06
RANKS, LAYERS, OUTPUT, MICRO_BATCHES, LAYER_S = 4, 16, 4, 8, 0.2
MODEL = dict(ffn_hidden_size=192, vocab_size=768 * OUTPUT)  # a layer then has as many weights as 768 tokens
SPLITS = ("E(t|)*15tL", "E(tt|)*3t|(t|t|t||)*2t|t|t|L", "E(ttt|)*3t|(tt|)*3L", "E(t*5|)*3tL")


def predictions(split):
    """Returns the replay's seconds, and those of the busiest rank's work plus a bubble."""
    *chunks, last = layers_of_chunks(split)
    seconds = [LAYER_S * layers for layers in (*chunks, last + OUTPUT)]
    forward, backward = (tuple(share * each for each in seconds) for share in (1 / 3, 2 / 3))
    busiest = max(sum(seconds[rank::RANKS]) for rank in range(RANKS))
    vp, most_layers = len(seconds) // RANKS, max(sum([*chunks, last][rank::RANKS]) for rank in range(RANKS))
    bubble = (RANKS - 1) * LAYER_S * most_layers / vp
    return pipeline_s(Pipeline(forward, backward, RANKS, MICRO_BATCHES, RANKS)), MICRO_BATCHES * busiest + bubble


def main():
    gc.freeze()
    sizes = dict(num_gpus_per_node=RANKS, pp=RANKS, micro_batch_size=1, global_batch_size=MICRO_BATCHES)
    compute_s, misses = MICRO_BATCHES * (LAYERS + OUTPUT) * LAYER_S / RANKS, []
    for split in SPLITS:
        scenario = Scenario("llama3_8b_perf", MODEL, sizes, dict(pipeline_split=split), None, compute_s, steps=2)
        measured = train(scenario).step_s
        replayed, summed = (seconds / measured - 1 for seconds in predictions(split))
        misses.append(abs(replayed))
        print(f"{split:32} {measured:.2f} s; the replay {replayed:+.1%}, a sum for each rank {summed:+.1%}", flush=True)
    return 0 if max(misses) <= BOUND else 1


if __name__ == "__main__":
    sys.exit(main())
