"""What a check has to say. docs/findings.md lists every code."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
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
    """Returns the way out of a misspelling: the nearest valid name, or all of them."""
    names = list(valid)
    nearest = get_close_matches(typed[:100], names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(names)}."


def printable(text: str) -> str:
    """Returns the text with its control characters escaped. Names come from files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
