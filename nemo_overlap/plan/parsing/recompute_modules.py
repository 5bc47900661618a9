"""The key `recompute_modules`: the parts of each layer that selective recompute runs again."""

import re
from typing import Any

from nemo_overlap.plan.findings import suggest
from nemo_overlap.plan.parsing.values import word

NO_MODULES = "none"
MODULES = ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts")


def recompute_modules(value: Any) -> str:
    """Parses a list, or names joined by + or commas. The clean form has +, since `nemo` cuts a value at a comma."""
    parts = value if isinstance(value, list | tuple) else re.split("[+,]", word(value).strip("[]()"))
    names = {word(part) for part in parts}
    if names in (set(), {NO_MODULES}):
        return NO_MODULES
    if unknown := sorted(names - set(MODULES)):
        way_out = suggest(unknown[0], MODULES).rstrip(".")
        raise ValueError(f"must name modules, as in layernorm+moe_act, and {unknown[0]!r} is unknown. {way_out}")
    return "+".join(module for module in MODULES if module in names)


def module_list(clean: str) -> list[str]:
    return [] if clean == NO_MODULES else clean.split("+")
