"""Lets our keys follow the factory on the `nemo` command line, as they follow the recipe in `nemo-overlap explain`."""

import inspect
import re
from typing import Any

from nemo_overlap import recipes
from nemo_overlap.plan.findings import JobError, did_you_mean, error
from nemo_overlap.plan.keys import KEYS, key_name
from nemo_overlap.plan.records.recipe import HF_RECIPE

_CALL = re.compile(r"\s*(?P<name>[\w.]+)(?:\((?P<arguments>.*)\))?\s*", re.DOTALL)
_KEYS_FOR_PARTS = {
    "model": f"For a model from Hugging Face, use the factory {HF_RECIPE}.",
    "data": "For a dataset, use data_path.",
    "resume": "A run resumes by itself from its dir; for other weights, use restore_from.",
    "log": "For the run's folder, use dir and name.",
}
_UNDOTTED = re.compile(r"(?P<key>[A-Za-z][\w-]*)=(?P<value>.*)", re.DOTALL)


def into_the_factory(factory: Any, words: list[str], command: Any) -> tuple[Any, list[str]]:
    """Returns the factory with the keys among `words` as its arguments, and the overrides that are left."""
    if not (isinstance(factory, str) and (call := _CALL.fullmatch(factory))):
        return factory, words
    name, overridable = call["name"].removeprefix(f"{recipes.__name__}."), set(inspect.signature(command).parameters)
    if name == HF_RECIPE:
        overridable -= {"model"}
    keys = {word: pair for word in words if (pair := _UNDOTTED.fullmatch(word)) and pair["key"] not in overridable}
    if name not in recipes.__all__:
        if ours := [word for word, pair in keys.items() if key_name(pair["key"]) in KEYS]:
            way_out = did_you_mean(name, recipes.__all__) or "Give it to with_overlap, in a factory of your own."
            raise JobError(
                error("unknown-key", f"{ours[0]} is a key of our recipes, and {name} is not one of them. {way_out}")
            )
        return factory, words

    _refuse_paths_for_parts(name, [word for word in words if word not in keys])
    arguments = [each.strip() for each in (call["arguments"] or "").split(",") if each.strip()]
    given = {key_name(key): value.strip() for key, _, value in (each.partition("=") for each in arguments)}
    for word, pair in keys.items():
        key, value = key_name(pair["key"]), pair["value"]
        if "," in value:
            way_out = "Write the value without one, give it as a file, or call the recipe from a script."
            raise JobError(error("bad-value", f"{word!r:.200} has a comma, where `nemo` cuts a value. {way_out}"))
        if given.setdefault(key, value) != value:
            raise JobError(error("bad-value", f"{key} is given as {given[key]} and as {value}. Keep one."))
        arguments.append(f"{key}={value}")
    return f"{call['name']}({','.join(arguments)})" if keys else factory, [word for word in words if word not in keys]


def _refuse_paths_for_parts(recipe: str, overrides: list[str]) -> None:
    """NeMo takes the name of a factory there. With a path for the model, nothing of the job could be checked."""
    for word in overrides:
        part, _, value = word.partition("=")
        if part in _KEYS_FOR_PARTS and (not _CALL.fullmatch(value) or value.lower() in ("true", "false")):
            raise JobError(error("unknown-key", f"{word!r:.200} is no key of {recipe}. {_KEYS_FOR_PARTS[part]}"))
