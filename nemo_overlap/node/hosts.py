"""The nodes that Slurm started this step on. A container has no `scontrol` to expand their list."""

import os
import re
from collections.abc import Iterable, Iterator


def expected_nodes() -> list[str]:
    """Returns the step's nodes, in Slurm's order; none outside Slurm."""
    patterns = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", os.environ.get("SLURM_STEP_NODELIST", ""))
    return [name for pattern in patterns for name in _expand(pattern)]


def _expand(pattern: str) -> Iterator[str]:
    """Expands a pattern such as `rack[1-2]-gpu[08-10,12]`."""
    if not (match := re.fullmatch(r"(.*?)\[(.*?)\](.*)", pattern)):
        yield pattern
        return
    prefix, spans, rest = match.groups()
    for span in spans.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{prefix}{number:0{len(first)}}{ending}" for ending in _expand(rest))


def name_some(nodes: Iterable[str], most: int = 32) -> str:
    names = sorted(nodes)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
