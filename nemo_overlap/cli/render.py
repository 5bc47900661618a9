"""Tables and findings for people. rich drops the colours for NO_COLOR and for pipes."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nemo_overlap.node.binding import as_ranges
from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.recipe import HF_RECIPE, Recipe
from nemo_overlap.preflighting.result import UNSEEN, Collectives, Preflight, RankTrace

if TYPE_CHECKING:
    from nemo_overlap.tuning.preview import Preview

_LEVEL_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}
_VERDICTS = {
    "passed": Text("The job passed its preflight", "bold green"),
    "failed": Text("The job cannot run", "bold red"),
    "undecided": Text("Preflight cannot tell whether the job can run", "yellow"),
}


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


def print_recipes(recipes: Iterable[Recipe]) -> None:
    headers = ("recipe", "parameters", "GPUs", "batch", "sequence", "published layouts on")
    rows = [
        (
            r.name,
            f"{r.model.parameters / 1e9:.1f} B",
            r.gpus,
            r.global_batch_size,
            r.seq_length,
            " ".join(r.published_on),
        )
        for r in recipes
    ]
    print_table(table_of(headers, rows))
    console().print(f"\n{HF_RECIPE} model=PATH_OR_NAME is the recipe of any model from Hugging Face that NeMo builds.")
    console().print(f"Known GPUs: {', '.join(GPUS)}")


def print_probe(node: Probe) -> None:
    rows = {
        "GPUs": f"{node.count} x {node.name}",
        "planned as": node.gpu.key,
        "compute capability": ".".join(map(str, node.capability)),
        "memory": f"{node.memory_mib} MiB",
        "NVLink domain in the node": node.nvlink_domain or "not reported",
        "NVLink fabric": node.fabric or "none between nodes",
        "active NICs": ", ".join(f"{nic} {rate:g} Gb/s" for nic, rate in node.nics.items()) or "none seen",
    }
    for index, near in enumerate(node.nearest):
        if near.cpus or near.memory_nodes:
            cpus, nodes = (as_ranges(set(numbers)) or "not reported" for numbers in (near.cpus, near.memory_nodes))
            rows[f"nearest GPU {index}"] = f"CPUs {cpus}, memory nodes {nodes}"
    print_table(table_of(("this node", ""), rows.items()))


def print_candidates(plans: Sequence[Plan], launch_lines: Sequence[str]) -> None:
    if not plans:
        return

    def row(plan: Plan) -> tuple[str, ...]:
        layout, memory, step = plan.layout, plan.predicted.memory, plan.predicted.step
        savers = {"recompute": layout.recompute_layers or layout.recompute_modules, "offload": layout.offload_layers}
        extras = [f"{name}:{how}" for name, how in savers.items() if how not in (0, "none")]
        described = " ".join([str(layout), *extras, *["ep_overlap"] * plan.overlap.ep_overlap])
        speed = ("-", "-", "-")
        if step:
            exposed = sum(step.exposed_s.values()) / step.step_s
            speed = (f"{step.tokens_per_s_per_gpu:,.0f}", f"{step.mfu:.0%}", f"{exposed:.1%}")
        return described, str(layout.micro_batch_size), *speed, f"{memory.total_gib:.0f} GiB" if memory else "-"

    out = console()
    headers = ("#", "layout", "micro-batch", "tokens/s/GPU", "MFU", "exposed comm.", "memory")
    title = "Estimates (from a model, not measurements), fastest first"
    if any(plan.predicted.correction for plan in plans):
        title = "Estimates, scaled by the trials in the tuned file, fastest first"
    print_table(table_of(headers, ((rank, *row(plan)) for rank, plan in enumerate(plans, 1)), title))
    out.print()
    for rank, line in enumerate(launch_lines, 1):
        out.print(f"{rank:>3}  {line}", soft_wrap=True)


def print_preflight(result: Preflight) -> None:
    out = console()
    subject = result.plan.title if result.plan.ok else result.plan.subject
    out.print(Text.assemble(_VERDICTS[result.verdict], f": {subject}."))
    print_findings(result.findings)
    if result.ranks:
        headers = ("rank", "stage", "layers", "micro-batches", "traced peak", "estimate", "also ran", "weights")
        title = f"On an emulated {result.plan.gpu} of {GPUS[result.plan.gpu].memory_gib} GiB (no GPU was used)"
        out.print()
        print_table(table_of(headers, map(_rank_row, result.ranks), title))
        out.print(f" Stages built: {len(result.stages)} of {result.plan.layout.pp}.\n")
    if collectives := [_collectives_row(trace, each) for trace in result.ranks for each in trace.collectives]:
        whole = result.plan.layout.micro_batches(result.plan.job)
        title = f"Collectives of that shortened step; the job's has {whole} micro-batches"
        print_table(table_of(("rank", "kind", "operation", "calls", "MiB", ""), collectives, title))
        out.print()
    if result.ranks:
        out.print(f"Preflight cannot see: {'; '.join(UNSEEN)}.", soft_wrap=True)


def print_tuning_preview(preview: "Preview") -> None:
    out, on_gpus = console(), not preview.plan.job.rehearsal
    rows = [
        (
            each.what,
            each.times,
            f"{each.estimated_s:.2f}" if each.estimated_s else "-",
            f"{each.minutes:.1f}",
            f"{preview.gpu_hours(each.minutes):.1f}" if on_gpus else "-",
        )
        for each in preview.trials
    ]
    out.print(Text(f"Dry run of tuning {preview.plan.title}", "bold"))
    print_table(table_of(("candidate", "trials", "estimated s a step", "minutes", "GPU-hours"), rows))

    def cost(minutes: float) -> str:
        return f"{minutes:,.0f} minutes" + f" and {preview.gpu_hours(minutes):,.0f} GPU-hours" * on_gpus

    out.print(
        f"\nThese {sum(each.times for each in preview.trials)} trials are estimated at {cost(preview.minutes)}. The "
        "settings are tried on the layout that wins, and noise or a gain brings more trials, within the budget of "
        f"{cost(preview.budget_minutes)}.",
        soft_wrap=True,
    )
    print_findings(preview.findings)


def _rank_row(trace: RankTrace) -> tuple[Any, ...]:
    estimate = "-" if trace.estimated_memory_gib is None else f"{trace.estimated_memory_gib:.1f} GiB"
    extras = [name for name, ran in (("validation", trace.validated), ("a save", trace.saved)) if ran]
    sizes = (trace.rank, trace.stage, "-" if trace.layers is None else trace.layers, trace.micro_batches)
    weights = "updated" if trace.weights_updated else "NOT updated"
    return *sizes, f"{trace.peak_memory_gib:.1f} GiB", estimate, ", ".join(extras) or "-", weights


def _collectives_row(trace: RankTrace, each: Collectives) -> tuple[Any, ...]:
    how = {True: Text("overlapped", "green"), False: Text("blocking"), None: Text("unseen (streams)", "yellow")}
    return trace.rank, each.kind, each.op, f"{each.count:,}", f"{each.bytes / 2**20:,.0f}", how[each.overlapped]
