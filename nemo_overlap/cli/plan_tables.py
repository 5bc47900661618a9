"""A plan in full, for `explain --all`."""

from typing import Any

from rich.console import Console
from rich.text import Text

from nemo_overlap.cli.render import console, print_findings, print_table, table_of
from nemo_overlap.cli.run_summary import run_rows
from nemo_overlap.plan.records.estimate import Estimate, Memory
from nemo_overlap.plan.records.pins import Origin
from nemo_overlap.plan.records.plan import Plan, brief
from nemo_overlap.plan.records.schedule import Schedule

_SECTIONS = {
    "layout": "Layout",
    "settings": "Overlap",
    "context": "Context parallelism",
    "companions": "Other settings",
    "schedule": "Schedule",
    "env": "Environment",
}
_ORIGIN_STYLES: dict[Origin | None, str] = {
    "measured": "bold green",
    "published": "green",
    "derived": "cyan",
    "estimated": "yellow",
    "user": "magenta",
}
_BAR_WIDTH = 50


def print_in_full(plan: Plan) -> None:
    out = console()
    out.print(Text(plan.title, "bold"))
    for section, values in plan.sections().items():
        if rows := _rows(plan, values):
            out.print()
            print_table(table_of(("setting", "value", "origin", "why"), rows, _SECTIONS[section]))
    out.print()
    if plan.predicted.memory:
        _print_estimate(plan.predicted, plan.predicted.memory, out)
        out.print()
    if plan.run:
        title = "The whole run (estimates)"
        print_table(table_of(("", ""), run_rows(plan, plan.run), title))
        out.print()
    print_findings(plan.findings)
    out.print(Text("The job can run.", "green") if plan.ok else Text("The job cannot run.", "bold red"))


def _rows(plan: Plan, section: dict[str, Any]) -> list[tuple[str, str, Text, str]]:
    """Makes a row of the values that share a reason. A userbuffer table's layers get a line each."""
    return [
        (
            "\n".join(values),
            "\n".join(" ".join(map(_shown, values, values.values())).split()),
            Text(why.origin or "", _ORIGIN_STYLES.get(why.origin, "")),
            why.reason,
        )
        for why, values in plan.by_reason(section).items()
    ]


def _shown(name: str, value: Any) -> str:
    return f"{value:,}" if name == Schedule.tokens.name else brief(value)


def _print_estimate(estimate: Estimate, memory: Memory, out: Console) -> None:
    out.print(Text("Estimate (from a model, not a measurement)", "bold"))
    margin = f", before a margin of {estimate.spare_memory_gib:g} GiB" if estimate.spare_memory_gib else ""
    out.print(f" peak memory {memory}{margin}")
    if (step := estimate.step) is None:
        out.print(" no estimate of speed: this GPU's peak rate is unknown")
        return
    out.print(f" {step}")
    if estimate.correction:
        out.print(f" the trials in the tuned file have scaled the model's step time by {estimate.correction:.2f}")
    elif accuracy := estimate.accuracy:
        errors = f"{accuracy.median_error:.1%} at the median, {accuracy.p90_error:.1%} at the 90th percentile"
        out.print(f" error on published runs of {accuracy.model_class} that the fit had not seen: {errors}")
        if accuracy.unmeasured:
            out.print(f" this job is far from those runs, so expect a larger error: {'; '.join(accuracy.unmeasured)}")
    for name, seconds in step.parts.items():
        if (share := seconds / step.step_s) >= 0.0005:
            out.print(Text.assemble(f" {name:>12} {share:6.1%} ", Text("#" * round(share * _BAR_WIDTH), "blue")))
