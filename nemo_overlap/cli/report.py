"""`nemo-overlap report`. Its imports wait until it runs, so that the other commands start quickly."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_overlap.plan.findings import JobError, error, printable
from nemo_overlap.plan.parsing.values import positive

if TYPE_CHECKING:
    from nemo_overlap.report.collect import Report

_MAX_MB = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a run's folder, a trace, a folder of traces, or a tuned file"
    )
    parser.add_argument("--html", metavar="FILE", help="also write a page with a timeline")
    parser.add_argument("--all", action="store_true", help="list every rank, however many there are")
    limit = f"refuse a trace that unpacks to more (default: {_MAX_MB})"
    parser.add_argument("--max-mb", default=_MAX_MB, metavar="MB", help=limit)


def report(arguments: argparse.Namespace) -> int:
    """Show how much communication was hidden, from a run's folder or profiler traces; or a tuning's trials."""
    from nemo_overlap.report.collect import collect
    from nemo_overlap.report.files import SUFFIXES

    try:
        max_mb = positive(arguments.max_mb)
    except ValueError as rule:
        raise JobError(error("bad-value", f"--max-mb {arguments.max_mb!r} {rule}.")) from None
    # Forgetting the page's name makes the first trace of a glob the file to overwrite.
    if arguments.html is not None and arguments.html.lower().endswith((".gz", *SUFFIXES)):
        raise JobError(error("bad-value", f"--html {arguments.html!r} looks like a trace. Name a page, as in a.html."))
    found = collect(arguments.paths, max_mb, timelines=arguments.html is not None)
    if arguments.html is not None:
        _write_page(found, Path(arguments.html))
    problems = [finding for finding in found.findings if finding.level != "note"]
    if arguments.json:
        print(json.dumps(found.to_dict(), indent=2))
        for problem in problems:
            print(problem, file=sys.stderr)
    else:
        _print(found, arguments.all)
    return int(any(problem.level == "error" for problem in problems))


def _write_page(found: "Report", path: Path) -> None:
    from nemo_overlap.report.page import render

    try:
        path.write_text(render(found), encoding="utf-8")
    except OSError as problem:
        found.findings.append(error("bad-file", f"Cannot write {str(path)!r}: {problem.strerror}. Check --html."))


def _print(found: "Report", every_rank: bool) -> None:
    from rich.table import Table
    from rich.text import Text

    from nemo_overlap.cli.render import console, print_findings, print_table
    from nemo_overlap.report import tunings
    from nemo_overlap.report.notable import notable
    from nemo_overlap.report.tables import Tables, headline

    out = console()
    if summary := headline(found):
        out.print(printable(summary), soft_wrap=True)
    for tuning in found.tunings:
        out.print(printable(tunings.summary(tuning)), soft_wrap=True)
    print_findings(replace(finding, message=printable(finding.message)) for finding in found.findings)
    shown = found.ranks if every_rank else notable(found.ranks)
    for table in Tables(found, shown).main():
        grid = Table(box=None, header_style="dim")
        for index, header in enumerate(table.headers):
            grid.add_column(header, justify="left" if index in table.text_columns else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        out.print()
        out.print(Text(printable(table.title), "bold"), soft_wrap=True)
        print_table(grid)
    if len(shown) < len(found.ranks):
        out.print("\nAdd --all to list every rank.")
