"""What a check has to say. docs/findings.md lists every code."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.level} [{self.code}] {self.message}"


def error(code: str, message: str) -> Finding:
    return Finding("error", code, message)


def warning(code: str, message: str) -> Finding:
    return Finding("warning", code, message)


def note(code: str, message: str) -> Finding:
    return Finding("note", code, message)


class JobError(ValueError):
    """The job cannot run, or was described wrongly. `findings` holds every reason."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def raise_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        raise JobError(*errors)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"nemo-overlap: {finding}", file=sys.stderr)


def suggest(typed: str, valid: Iterable[str]) -> str:
    """Returns the way out of a wrong name: the one that it likely misspells or shortens, or else all of them."""
    names = list(valid)
    return did_you_mean(typed, names) or f"Choose from {', '.join(names)}."


def did_you_mean(typed: str, valid: Iterable[str]) -> str | None:
    """A name with one word changed, as num_layers is to num_nodes, means something else, and gets no hint."""
    typed = typed[:100]
    likeness = {name: SequenceMatcher(None, typed, name).ratio() for name in valid if _may_mean(typed, name)}
    meant = [name for name, ratio in likeness.items() if ratio == max(likeness.values())]
    meant = [name for name in meant if name[0] == typed[:1]] or meant  # the first letter is seldom the wrong one
    return f"Did you mean {' or '.join(meant)}?" if 0 < len(meant) <= 3 else None


def _may_mean(typed: str, name: str) -> bool:
    if re.findall(r"\d+", typed) != re.findall(r"\d+", name):  # another size is another model
        return False
    if sorted(typed.replace("_", "")) == sorted(name.replace("_", "")):
        return True
    if name.startswith(typed) and 2 * len(typed) > len(name) and len(typed) > 2:
        return True
    same = sum(block.size for block in SequenceMatcher(None, typed, name).get_matching_blocks())
    slips = max(len(typed), len(name)) - same
    return same >= 2 and slips <= (1 if len(name) < 14 else 2) and (len(name) > 3 or same == len(name))


def printable(text: str) -> str:
    """Returns the text with its control characters escaped. Names come from files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
