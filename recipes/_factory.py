"""Turns a Recipe into the function that users and the `nemo` command call."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from nemo_overlap.plan.keys import KEYS, TOPICS, key_lines, user_pins
from nemo_overlap.plan.parsing.values import spans, text
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.setting import Setting


def _parameter(key: Setting[Any]) -> Parameter:
    # The `nemo` command parses by annotation. Any lets values through as typed, except that it turns `none` into None.
    verbatim = key.parse in (text, spans) or key.default == "none"
    return Parameter(key.name, Parameter.KEYWORD_ONLY, default=None, annotation=str if verbatim else Any)


# `**misspelt` lets an unknown key reach our parser, which names the nearest valid one.
_SIGNATURE = Signature([*map(_parameter, KEYS.values()), Parameter("misspelt", Parameter.VAR_KEYWORD, annotation=Any)])
_ARGUMENTS = "".join(f"    {line}\n" for record in TOPICS.values() for line in key_lines(record))


def factory(recipe: Recipe) -> Callable[..., Any]:
    def make(**keys: Any) -> Any:
        return _build(recipe, keys)

    vars(make).update(recipe=recipe)
    return _named(make, recipe.name, recipe.nemo_config, _SIGNATURE, _ARGUMENTS)


def factory_of_any_model(name: str, recipe_for: Callable[[Any], Recipe]) -> Callable[..., Any]:
    def make(model: Any = None, **keys: Any) -> Any:
        return _build(recipe_for(model), keys)

    first = Parameter("model", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=str)
    signature = Signature([first, *_SIGNATURE.parameters.values()])
    line = "    model: A Hugging Face config.json, the folder that holds one, or a name on the hub.\n"
    return _named(make, name, "a Hugging Face model", signature, line + _ARGUMENTS)


def _build(recipe: Recipe, keys: dict[str, Any]) -> Any:
    pins = user_pins(keys)  # before the slow import, so that a typo is reported at once
    from nemo_overlap.graph.on_node import build_for_this_process

    return build_for_this_process(recipe, pins)


def _named(make: Callable[..., Any], name: str, model: str, signature: Signature, arguments: str) -> Callable[..., Any]:
    make.__name__ = make.__qualname__ = name
    make.__module__ = __package__
    summary = f"Makes a `run.Partial` of `llm.pretrain` for {model}, tuned on the compute node."
    make.__doc__ = f"{summary}\n\nArgs:\n{arguments}"
    vars(make).update(__signature__=signature)
    return make
