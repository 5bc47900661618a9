"""Tables and findings for people. rich drops the colours for NO_COLOR and for pipes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nemo_overlap.plan.findings import Finding

_LEVEL_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}


def console() -> Console:
    # Users' text stays text, and a pipe gets lines that are wide enough to grep.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)


def print_table(table: Table) -> None:
    """Prints a table without the spaces that rich pads each line with."""
    out = console()
    with out.capture() as captured:
        out.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def table_of(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> Table:
    grid = Table(box=None, title=title, title_justify="left", title_style="bold", header_style="dim")
    grid.show_header = any(headers)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return grid


def print_findings(findings: Iterable[Finding]) -> None:
    out = console()
    for finding in findings:
        label = Text(f"{finding.level} [{finding.code}]", _LEVEL_STYLES[finding.level])
        out.print(Text.assemble(label, f" {finding.message}"), soft_wrap=True)
