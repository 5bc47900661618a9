"""Reads a recipe and its `key=value` words, as every command takes them."""

from argparse import Namespace

from nemo_overlap.plan.findings import JobError, error, suggest
from nemo_overlap.plan.keys import key_name, user_pins
from nemo_overlap.plan.parsing.values import word
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import HF_RECIPE, Recipe
from nemo_overlap.plan.rules.variables import MANAGED
from nemo_overlap.recipes import RECIPES
from nemo_overlap.recipes.huggingface import recipe_for_model

_MODEL = "model"  # the argument of hf_model_perf, which no other recipe has


def read_recipe(arguments: Namespace) -> Recipe:
    name, model = word(arguments.recipe).replace("-", "_"), _read_model(arguments)
    if name == HF_RECIPE:
        return recipe_for_model(model)
    if name not in RECIPES:
        hint = suggest(name, [*RECIPES, HF_RECIPE])
        raise JobError(error("unknown-recipe", f"{arguments.recipe!r} is not a recipe. {hint}"))
    if model is not None:
        raise JobError(error("unknown-key", f"{name} is one model. For model={model}, use the recipe {HF_RECIPE}."))
    return RECIPES[name]


def _read_model(arguments: Namespace) -> str | None:
    models = list(dict.fromkeys(value for key, value in typed_pairs(arguments) if key_name(key) == _MODEL))
    if len(models) > 1:
        raise JobError(error("bad-value", f"model is given as {models[0]} and as {models[1]}. Keep one."))
    return models[0] if models else None


def typed_pairs(arguments: Namespace) -> list[tuple[str, str]]:
    pairs = []
    for entry in _joined(arguments.keys):
        key, equals, value = (part.strip() for part in entry.partition("="))
        if key and not equals:
            raise JobError(error("bad-value", f"{entry!r} is not of the form key=value, such as tp=2."))
        if key or value:
            pairs.append((key, value))
    return pairs


def _joined(words: list[str]) -> list[str]:
    """Joins `tp = 2`, which the shell has split into three words."""
    entries: list[str] = []
    for each in words:
        begins_with_equals = each.lstrip().startswith("=")
        if entries and (begins_with_equals or (entries[-1].endswith("=") and "=" not in each)):
            entries[-1] += each
        else:
            entries.append(each)
    return entries


def read_env(arguments: Namespace) -> dict[str, str]:
    """Reads each `NAME=value` of a variable that the plan sets. It stands for the executor's variable."""
    return {key.upper(): value for key, value in typed_pairs(arguments) if key.upper() in MANAGED}


def read_keys(arguments: Namespace) -> Pins:
    pairs = [
        (key, value) for key, value in typed_pairs(arguments) if key.upper() not in MANAGED and key_name(key) != _MODEL
    ]
    return user_pins([*pairs, (Job.gpu.name, getattr(arguments, "gpu", None))])


def factory_keys(arguments: Namespace) -> Pins:
    """Reads all that the factory is to be called with."""
    model = _read_model(arguments)
    return Pins.named({_MODEL: model} if model else {}) | read_keys(arguments)
