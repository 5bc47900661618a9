"""NeMo's own recipes with each feature that the memory model knows, traced against its estimate. `make sweep` runs it.

Most have fewer layers than the real model, so that a trace takes seconds.
"""

import sys

import fiddle as fdl
import nemo_run as run
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from nemo.collections import llm

from nemo_overlap import with_overlap
from nemo_overlap.preflighting.submit import submit
from nemo_overlap.preflighting.worker import Worker

BOUND = 0.06
_STRATEGY = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "split": "pipeline_model_parallel_layout",
}


def edited(recipe, nodes=1, batch=32, tokens=4096, modules=None, **changes):
    """Lays sizes, a batch and fields of the model's config over a stock recipe."""
    strategy, config = recipe.trainer.strategy, recipe.model.config
    sizes = {"tp": 1, "pp": 1, "vp": None, "cp": 1, "ep": 1, "etp": None, "split": None}
    fdl.assign(strategy, **{_STRATEGY[name]: changes.pop(name, usual) for name, usual in sizes.items()})
    strategy.sequence_parallel = strategy.tensor_model_parallel_size > 1
    strategy.num_layers_in_first_pipeline_stage = strategy.num_layers_in_last_pipeline_stage = None
    recipe.trainer.num_nodes, recipe.trainer.devices = nodes, 8
    fdl.assign(recipe.data, seq_length=tokens, global_batch_size=batch, micro_batch_size=1)
    fdl.assign(config, recompute_granularity="selective" if modules else None, recompute_modules=modules)
    fdl.assign(config, recompute_method=None, recompute_num_layers=None, seq_length=tokens, **changes)
    return recipe


def qwen(**changes):
    recipe = llm.qwen3_30b_a3b.pretrain_recipe()
    return edited(recipe, **{"ep": 8, "etp": 1, "num_layers": 8, "tokens": 16384} | changes)


def deepseek(name="deepseek_v2_lite", dense=1, layers=8, **changes):
    pattern = [0] * dense + [1] * (layers - dense)
    usual = {"ep": 8, "etp": 1, "num_layers": layers, "moe_layer_freq": pattern, "tokens": 8192, "vocab_size": 102400}
    recipe = getattr(llm, name).pretrain_recipe()
    recipe.trainer.callbacks = []  # DeepEP is native code
    return edited(recipe, **usual | changes)


def lora(targets=None, **changes):
    recipe = llm.llama3_8b.finetune_recipe(peft_scheme="lora")
    recipe.peft.target_modules = targets or ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
    return with_overlap(edited(recipe, **{"num_layers": 16, "vocab_size": 128256} | changes))


def dense(name="llama3_8b", **changes):
    return edited(getattr(llm, name).pretrain_recipe(), **{"num_layers": 12, "tokens": 16384} | changes)


def published_qwen():
    recipe = llm.qwen3_235b_a22b.pretrain_recipe()
    return edited(
        recipe, nodes=32, batch=256, tokens=16384, modules=["layernorm", "moe"], tp=4, pp=8, vp=4, ep=8, etp=1
    )


BLOCK_SPEC = run.Partial(get_gpt_decoder_block_spec, use_transformer_engine=True)
V3 = {"name": "deepseek_v3", "nodes": 8, "batch": 128, "ep": 32, "tokens": 4096, "mtp_num_layers": None}
CASES = {
    "many small experts": qwen,
    "many small experts, TP 2": lambda: qwen(tp=2),
    "shared experts": lambda: qwen(moe_shared_expert_intermediate_size=6144),
    "dense layers, every second": lambda: qwen(moe_layer_freq=2, transformer_layer_spec=BLOCK_SPEC),
    "latent attention, dense first layer": deepseek,
    "latent attention, TP 2, PP 2": lambda: deepseek(nodes=2, tp=2, pp=2),
    "latent attention, compressed queries": lambda: deepseek(dense=3, pp=2, **V3),
    "latent attention, stated stages": lambda: with_overlap(deepseek(dense=3, pp=2, vp=2, split="Et*3|tt|tt|tL", **V3)),
    "multi-token prediction": lambda: deepseek(layers=4, pp=2, **V3 | {"mtp_num_layers": 1}),
    "sliding window": lambda: dense("mistral_7b", window_size=[4096, 0], vocab_size=32768),
    "LoRA": lora,
    "LoRA on queries, keys and values": lambda: lora(["linear_qkv"]),
    "LoRA, TP 2, PP 2": lambda: lora(tp=2, pp=2, tokens=8192),
    "recompute of mlp": lambda: dense(modules=["mlp"], vocab_size=32768),
    "recompute of core_attn and layernorm": lambda: dense(modules=["core_attn", "layernorm"], vocab_size=32768),
    "recompute of moe_act and layernorm": lambda: qwen(modules=["moe_act", "layernorm"]),
    "recompute of moe": lambda: qwen(modules=["moe"]),
    "recompute of mla_up_proj and mlp": lambda: deepseek(dense=3, pp=2, modules=["mla_up_proj", "mlp"], **V3),
    "recompute of shared_experts": lambda: deepseek(modules=["shared_experts"], moe_shared_expert_overlap=False),
    "Qwen3-235B as published": published_qwen,
}


def misses(result):
    return [rank.estimated_memory_gib / rank.peak_memory_gib - 1 for rank in result.ranks]


def main():
    within = True
    with Worker() as worker:
        for name, make in CASES.items():
            if all(word in name for word in sys.argv[1:]):
                result = worker.run(submit(make(), "h100", {}))
                within &= result.ok and max(map(abs, misses(result))) <= BOUND
                peaks = [
                    f"{rank.peak_memory_gib:.1f} GiB {miss:+.1%}"
                    for rank, miss in zip(result.ranks, misses(result), strict=True)
                ]
                print(f"{result.verdict:9} {name}: {', '.join(peaks)}", flush=True)
                print(*(f"    {finding}\n" for finding in result.findings if not result.ok), sep="", end="")
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
