"""Lets our keys follow the factory on the `nemo` command line, as they follow the recipe in `nemo-overlap explain`."""

import inspect
import re
from typing import Any

from nemo_overlap import recipes
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import KEYS, key_name
from nemo_overlap.plan.records.recipe import HF_RECIPE

_CALL = re.compile(r"\s*(?P<name>[\w.]+)(?:\((?P<arguments>.*)\))?\s*", re.DOTALL)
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
            way_out = "Use a factory from `nemo-overlap list`, or give the key to with_overlap in a factory of yours."
            raise JobError(error("unknown-key", f"{ours[0]} is a key of our recipes, and {name} is none. {way_out}"))
        return factory, words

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
