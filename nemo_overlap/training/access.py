"""Reads an object and its Fiddle config alike, so that one reader serves a recipe and the live trainer."""

from collections.abc import Mapping
from typing import Any

import fiddle as fdl


def get(owner: Any, name: str, default: Any = None) -> Any:
    """Returns the attribute, or `default` if it is missing or None."""
    try:
        value = getattr(owner, name) if has(owner, name) else None
    except AttributeError:  # Fiddle: an argument without a default
        value = None
    except ValueError:  # Fiddle: one with a default_factory
        value = _made_by_default(owner, name)
    return default if value is None else value


def _made_by_default(config: Any, name: str) -> Any:
    factory = getattr(getattr(class_of(config), "__dataclass_fields__", {}).get(name), "default_factory", None)
    return factory() if callable(factory) else None


def has(owner: Any, name: str) -> bool:
    if isinstance(owner, fdl.Buildable):
        return name in owner.__signature_info__.parameters or name in owner.__arguments__  # the latter for **kwargs
    return hasattr(owner, name)


def explicit_arguments(config: Any) -> Mapping[str, Any]:
    """Returns the arguments that were given, as far as is known. NeMo records them for its configs, as `__io__`."""
    record = config if isinstance(config, fdl.Buildable) else get(config, "__io__")
    arguments: Mapping[str, Any] = fdl.ordered_arguments(record) if isinstance(record, fdl.Buildable) else {}
    return arguments


def class_of(node: Any) -> Any:
    """Returns the class of an object, or what a Fiddle config would call."""
    return fdl.get_callable(node) if isinstance(node, fdl.Buildable) else type(node)


def is_a(node: Any, *classes: type) -> bool:
    kind = class_of(node)
    return isinstance(kind, type) and issubclass(kind, classes)


def build_if_config(value: Any) -> Any:
    return fdl.build(value) if isinstance(value, fdl.Buildable) else value
