"""Holds `check` against the emulated GPU on one of NeMo's own recipes for each architecture. `make sweep` runs it.

A job that `check` refuses is let through, to see that it really fails. Words as arguments choose among the recipes.
"""

import sys
from collections import Counter

from nemo.collections import llm

from benchmarks.agreement import judge_recipe
from nemo_overlap import with_overlap
from tests.support.lenient import LenientWorker

PRE_TRAINING = (
    *("baichuan2_7b", "bert_110m", "chatglm3_6b", "deepseek_v2_lite", "gemma_2b", "gemma2_2b", "gemma3_1b", "hyena_1b"),
    *("llama2_7b", "llama3_8b", "llama31_nemotron_nano_8b", "llama32_1b", "mamba2_130m", "mistral_7b", "mixtral_8x7b"),
    *("nemotron3_4b", "nemotronh_4b", "phi3_mini_4k_instruct", "qwen2_500m", "qwen3_600m", "qwen3_30b_a3b"),
    *("starcoder_15b", "starcoder2_3b", "t5_220m"),
)
FINE_TUNING = ("e5_340m", "llama_embedding_1b", "llama_reranker_1b", "llama33_nemotron_super_49b")


def with_vocabulary(recipe, tokens):
    recipe.model.config.vocab_size = tokens  # it would come with the checkpoint
    return recipe


def gpt_oss():
    return llm.gpt_oss_20b.finetune_recipe()


CASES = {
    **{name: getattr(llm.recipes, name).pretrain_recipe for name in PRE_TRAINING},
    **{name: getattr(llm.recipes, name).finetune_recipe for name in FINE_TUNING},
    "gpt3_175b": lambda: llm.gpt3_175b.pretrain_recipe(num_nodes=64),
    "gpt_oss_20b": gpt_oss,
    "gpt_oss_20b with_overlap": lambda: with_overlap(gpt_oss()),
    "llama4_e16": lambda: llm.llama4_e16.pretrain_recipe(num_nodes=16),
    "llama3_8b with LoRA": lambda: with_vocabulary(llm.llama3_8b.finetune_recipe(peft_scheme="lora"), 128256),
    "llama3_8b packed": lambda: with_vocabulary(llm.llama3_8b.finetune_recipe(packed_sequence=True), 128256),
    **{
        f"{name} with layout=auto": lambda name=name: with_overlap(getattr(llm, name).pretrain_recipe(), layout="auto")
        for name in ("deepseek_v2_lite", "llama2_7b", "mistral_nemo_12b", "qwen3_32b", "starcoder_15b")
    },
}


def main():
    outcomes, wrong = Counter(), 0
    with LenientWorker() as worker:
        for name, make in CASES.items():
            if all(word in name for word in sys.argv[1:]):
                judged = judge_recipe(make(), worker)
                outcomes[judged.outcome] += 1
                wrong += judged.disagrees
                reasons = [
                    finding for finding in judged.findings if finding.level == "error" or "limit" in finding.code
                ]
                print(f"{name}: {judged.outcome}", *reasons, sep="\n    ", flush=True)
    print(*(f"{count:5} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
