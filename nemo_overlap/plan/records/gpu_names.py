"""How the names of GPUs are compared. One digit or letter makes another product, so nearness means nothing here."""

import re
from collections.abc import Mapping

_LOOK_ALIKES = str.maketrans("oil", "011", "-")


def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "-", name.strip().lower()).removeprefix("nvidia-")


def hint(typed: str, key_by_name: Mapping[str, str]) -> str:
    """Returns the keys that a name may have meant, if it misspells or shortens theirs, and otherwise all keys."""
    meant = [key for name, key in key_by_name.items() if _may_mean(normal(typed), name)]
    if meant:
        return f"Did you mean {' or '.join(dict.fromkeys(meant))}?"
    return f"Choose from {', '.join(dict.fromkeys(key_by_name.values()))}."


def _may_mean(typed: str, name: str) -> bool:
    if typed.translate(_LOOK_ALIKES) == name.translate(_LOOK_ALIKES):
        return True
    words, known = typed.split("-"), name.split("-")
    same_model = words[0] == known[0] and re.search(r"\d", words[0])  # "RTX" alone is a whole family
    return bool(same_model) and set(words) <= set(known)
