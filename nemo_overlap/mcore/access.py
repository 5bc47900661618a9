"""Reads an object and its Fiddle config alike, so that one reader serves a recipe and the live trainer."""

import sys
from collections.abc import Mapping
from typing import Any


def is_config(value: Any) -> bool:
    """Tells whether it is a Fiddle config. A Bridge job has none, and need not have Fiddle."""
    return "fiddle" in sys.modules and isinstance(value, sys.modules["fiddle"].Buildable)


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
    if is_config(owner):
        return name in owner.__signature_info__.parameters or name in owner.__arguments__  # the latter for **kwargs
    return hasattr(owner, name)


def explicit_arguments(config: Any) -> Mapping[str, Any]:
    """Returns the arguments that were given, as far as is known. NeMo records them for its configs, as `__io__`."""
    record = config if is_config(config) else get(config, "__io__")
    arguments: Mapping[str, Any] = sys.modules["fiddle"].ordered_arguments(record) if is_config(record) else {}
    return arguments


def class_of(node: Any) -> Any:
    """Returns the class of an object, or what a Fiddle config would call."""
    return sys.modules["fiddle"].get_callable(node) if is_config(node) else type(node)


def is_a(node: Any, *classes: type) -> bool:
    kind = class_of(node)
    return isinstance(kind, type) and issubclass(kind, classes)


def build_if_config(value: Any) -> Any:
    return sys.modules["fiddle"].build(value) if is_config(value) else value
