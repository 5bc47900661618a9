"""Holds `check` against the emulated GPU, on small jobs drawn at random. `make sweep` runs it.

A job that the check accepts must step. One that it refuses as a crash is let through, and must then fail.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nemo.collections import llm
from nemo.collections.llm.recipes.precision import mixed_precision

from nemo_overlap import check, recipes, with_overlap
from nemo_overlap.plan.findings import Finding
from tests.support.lenient import CRASHES, LenientWorker

MODELS = ("llama3_8b", "mixtral_8x7b", "nemotron3_8b")
GPU = "b200"
_STRATEGY = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
_PLUGINS = {
    "bf16": mixed_precision.bf16_mixed,
    "fp16": mixed_precision.fp16_mixed,
    "fp8": mixed_precision.bf16_with_fp8_mixed,
    "mxfp8": mixed_precision.bf16_with_mxfp8_mixed,
}
# Each job takes a few of these. They are dotted overrides, as on the command line.
_EDITS: list[dict[str, Any]] = [
    *(
        {"model.config.recompute_granularity": "full", "model.config.recompute_method": method}
        | {"model.config.recompute_num_layers": layers}
        for method in ("block", "uniform")
        for layers in (1, 3)
    ),
    *(
        {"model.config.recompute_granularity": "selective", "model.config.recompute_modules": modules}
        for modules in (["core_attn"], ["layernorm", "mlp"], ["moe"], ["moe_act"])
    ),
    *({"model.config.cpu_offloading": True, "model.config.cpu_offloading_num_layers": layers} for layers in (1, 3)),
    *({"model.config.cp_comm_type": kind} for kind in ("p2p", "a2a", "all_gather")),
    *({"model.config.num_query_groups": groups} for groups in (1, 2)),
    *({"trainer.strategy.num_distributed_optimizer_instances": count} for count in (2, 3)),
    {"model.config.window_size": [1024, 0]},
    {"model.config.qk_layernorm": True},
    {"model.config.attention_dropout": 0.1},
    {"model.config.share_embeddings_and_output_weights": True},
    {"model.config.moe_grouped_gemm": True},
    {"model.config.distribute_saved_activations": True},
    {"trainer.strategy.num_layers_in_last_pipeline_stage": 2},
    {"trainer.strategy.account_for_loss_in_pipeline_split": True},
    {"optim.config.use_distributed_optimizer": False},
    {"optim.config.use_precision_aware_optimizer": True},
    {"optim.config.clip_grad": 0.0},
]


class Drawn(NamedTuple):
    model: str
    kind: str  # ours, stock, or stock under with_overlap
    keys: dict[str, Any]
    edits: dict[str, Any]


class Judged(NamedTuple):
    outcome: str
    findings: Sequence[Finding] = ()

    @property
    def disagrees(self) -> bool:
        return self.outcome.startswith("WRONGLY")


def draw(seed: int) -> Drawn:
    chance = random.Random(seed)
    pick, model = chance.choice, chance.choice(MODELS)
    pp = pick([1, 1, 2, 2, 4])
    keys = dict(tp=pick([1, 1, 2, 4]), pp=pp, vp=pick([1, 2]) if pp > 1 else 1, cp=pick([1, 1, 2, 4]))
    keys |= dict(ep=pick([1, 2, 8]) if "mixtral" in model else 1, micro_batch_size=pick([1, 1, 2]))
    keys |= dict(seq_length=pick([2048, 2048, 2048, 2040, 2044]), global_batch_size=pick([32, 32, 32, 48]))
    edits = {"model.config.num_layers": pick([4, 8, 8, 6])}
    for edit in chance.sample(_EDITS, pick([0, 1, 1, 2, 3])):
        edits |= edit
    precision = pick(["bf16", *_PLUGINS])
    return Drawn(model, pick(["ours", "stock", "with_overlap"]), keys | {"precision": precision}, edits)


def build(job: Drawn) -> Any:
    if job.kind == "ours":
        recipe = getattr(recipes, f"{job.model}_perf")(gpu=GPU, num_nodes=2, cuda_graphs=False, **job.keys)
    else:
        recipe = _stock(job.model, job.keys)
    for path, value in job.edits.items():
        *parents, field = path.split(".")
        piece = recipe
        for parent in parents:
            piece = getattr(piece, parent)
        setattr(piece, field, value)
    return with_overlap(recipe) if job.kind == "with_overlap" else recipe


def _stock(model: str, keys: dict[str, Any]) -> Any:
    recipe = getattr(llm, model).pretrain_recipe(num_nodes=2)
    strategy = recipe.trainer.strategy
    for key, field in _STRATEGY.items():
        setattr(strategy, field, None if (key, keys[key]) == ("vp", 1) else keys[key])
    strategy.sequence_parallel = keys["tp"] > 1
    for key in ("seq_length", "micro_batch_size", "global_batch_size"):
        setattr(recipe.data, key, keys[key])
    recipe.model.config.seq_length = keys["seq_length"]
    recipe.trainer.plugins = _PLUGINS[keys["precision"]]()
    return recipe


def judge(job: Drawn, worker: LenientWorker) -> Judged:
    return judge_recipe(build(job), worker)


def judge_recipe(recipe: Any, worker: LenientWorker) -> Judged:
    refusals = [finding for finding in check(recipe, GPU).findings if finding.level == "error"]
    if any(finding.code not in CRASHES for finding in refusals):
        return Judged("refused, and not let through", refusals)
    result = worker.force(recipe, GPU)
    errors = [finding for finding in result.findings if finding.level == "error"]
    if result.verdict == "undecided" or not result.plan.ok:
        return Judged("undecided", result.findings)
    if refusals:
        fails = any(finding.code != "overlap-missing" for finding in errors)
        return Judged("refused, and fails") if fails else Judged("WRONGLY refused", refusals)
    return Judged("accepted, and steps") if result.ok else Judged("WRONGLY accepted", errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these jobs")
    parser.add_argument("--jobs", type=int, default=500)
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    wrong = 0
    with LenientWorker() as worker:
        for seed in arguments.seeds or range(arguments.jobs):
            judged = judge(job := draw(seed), worker)
            outcomes[judged.outcome] += 1
            wrong += judged.disagrees
            if judged.disagrees or arguments.seeds:
                print(f"{seed}: {judged.outcome}: {job}", *judged.findings, sep="\n    ", flush=True)
    print(*(f"{count:5} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
