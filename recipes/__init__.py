"""The recipe factories. Importing them is cheap: NeMo loads when one is called."""

from nemo_overlap.plan.records.recipe import HF_RECIPE, Recipe
from nemo_overlap.recipes.gpt3 import gpt3_5b_perf, gpt3_20b_perf, gpt3_175b_perf
from nemo_overlap.recipes.huggingface import hf_model_perf
from nemo_overlap.recipes.llama import (
    llama3_8b_perf,
    llama3_70b_perf,
    llama31_8b_perf,
    llama31_70b_perf,
    llama31_405b_perf,
)
from nemo_overlap.recipes.mixtral import mixtral_8x7b_perf, mixtral_8x22b_perf
from nemo_overlap.recipes.nemotron import (
    nemotron3_8b_perf,
    nemotron3_22b_perf,
    nemotron4_15b_perf,
    nemotron4_340b_perf,
)

__all__ = [
    "gpt3_5b_perf",
    "gpt3_20b_perf",
    "gpt3_175b_perf",
    "hf_model_perf",
    "llama3_8b_perf",
    "llama3_70b_perf",
    "llama31_8b_perf",
    "llama31_70b_perf",
    "llama31_405b_perf",
    "mixtral_8x7b_perf",
    "mixtral_8x22b_perf",
    "nemotron3_8b_perf",
    "nemotron3_22b_perf",
    "nemotron4_15b_perf",
    "nemotron4_340b_perf",
]

RECIPES: dict[str, Recipe] = {name: globals()[name].recipe for name in __all__ if name != HF_RECIPE}
"""The data behind each factory of one model, by its name."""
