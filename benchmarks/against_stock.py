"""Estimates our plan against NeMo's own performance recipe, on the same nodes and batch. Nothing here is measured."""

from dataclasses import replace

from nemo.collections.llm import recipes as stock_recipes

from nemo_overlap import check
from nemo_overlap.graph.check import read_for_gpu
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes import RECIPES

COLUMNS = ("a100", "h100", "h200", "b200", "gb200", "b300", "gb300")
_STOP_AN_ESTIMATE = {"out-of-memory", "no-layout"}
_OTHER_SIZES = {"nemotron4_340b_perf": 384}  # NeMo's layout needs a multiple of 192 GPUs


def cell(recipe, gpus, gpu):
    """Returns our tokens a second over stock's, both in bf16 with 16-bit gradients, on synthetic data."""
    per_node, batch = GPUS[gpu].gpus_per_node, recipe.global_batch_size * gpus // recipe.gpus
    factory = getattr(stock_recipes, recipe.name.removesuffix("_perf")).pretrain_recipe
    stock = factory(num_nodes=gpus // per_node, num_gpus_per_node=per_node, performance_mode=True)
    stock.data.global_batch_size, stock.model.config.vocab_size = batch, recipe.model.vocab
    stock.trainer.plugins.grad_reduce_in_fp32 = stock.trainer.enable_checkpointing = False
    job = read_for_gpu(stock, gpu).job
    keys = dict(gpu=gpu, seq_length=job.seq_length, token_dropping=job.config.moe_pad_expert_input_to_capacity or None)
    keys |= dict(num_nodes=gpus // per_node, num_gpus_per_node=per_node, global_batch_size=batch)
    our_job, request = describe(recipe, user_pins(keys))
    ours, theirs = resolve_before_launch(replace(our_job, samples_per_gpu=None), request), check(stock, gpu)
    if not ours.ok:
        return "neither fits"
    if not theirs.predicted.step or _STOP_AN_ESTIMATE & {finding.code for finding in theirs.findings}:
        return "does not fit" if theirs.predicted.step else "invalid"
    return f"{theirs.predicted.step.step_s / ours.predicted.step.step_s:.2f}{'' if theirs.ok else '*'}"


def main():
    print(f"| Model | GPUs | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 2)}")
    for name, recipe in RECIPES.items():
        if hasattr(stock_recipes, name.removesuffix("_perf")):
            gpus = _OTHER_SIZES.get(name, recipe.gpus)
            print(f"| `{name}` | {gpus} | {' | '.join(cell(recipe, gpus, gpu) for gpu in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
