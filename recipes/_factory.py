"""Turns a Recipe into the function that users and the `nemo` command call."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from nemo_overlap.plan.keys import KEYS, parse_keys
from nemo_overlap.plan.recipe import RECIPES, Recipe

# The `nemo` command parses by annotation. Any lets values through as typed, except that it turns `none` into None.
# `**misspelt` lets an unknown key reach our parser, which names the nearest valid one.
_WORDS = ("name", "dir", "data_path", "tokenizer", "restore_from", "profile_steps", "profile_ranks", "recompute")
_SIGNATURE = Signature(
    [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=str if key in _WORDS else Any) for key in KEYS]
    + [Parameter("misspelt", Parameter.VAR_KEYWORD, annotation=Any)]
)


def factory(recipe: Recipe) -> Callable[..., Any]:
    def make(**keys: Any) -> Any:
        parsed = parse_keys(keys)  # before the slow import, so that a typo is reported at once
        from nemo_overlap.graph.build import build_recipe

        return build_recipe(recipe, parsed)

    make.__name__ = make.__qualname__ = recipe.name
    make.__module__ = __package__
    make.__doc__ = f"A `run.Partial` of `llm.pretrain` for {recipe.nemo_config}, tuned on the compute node."
    make.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    RECIPES[recipe.name] = recipe
    return make
