"""A preflight's result, for people."""

from typing import Any

from rich.text import Text

from nemo_overlap.cli.render import console, print_findings, print_table, table_of
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.preflighting.result import UNSEEN, Collectives, Preflight, RankTrace

_VERDICTS = {
    "passed": Text("The job passed its preflight", "bold green"),
    "failed": Text("The job cannot run", "bold red"),
    "undecided": Text("Preflight cannot tell whether the job can run", "yellow"),
}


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


def _rank_row(trace: RankTrace) -> tuple[Any, ...]:
    estimate = "-" if trace.estimated_memory_gib is None else f"{trace.estimated_memory_gib:.1f} GiB"
    extras = [name for name, ran in (("validation", trace.validated), ("a save", trace.saved)) if ran]
    sizes = (trace.rank, trace.stage, "-" if trace.layers is None else trace.layers, trace.micro_batches)
    weights = "updated" if trace.weights_updated else "NOT updated"
    return *sizes, f"{trace.peak_memory_gib:.1f} GiB", estimate, ", ".join(extras) or "-", weights


def _collectives_row(trace: RankTrace, each: Collectives) -> tuple[Any, ...]:
    how = {True: Text("overlapped", "green"), False: Text("blocking"), None: Text("unseen (streams)", "yellow")}
    return trace.rank, each.kind, each.op, f"{each.count:,}", f"{each.bytes / 2**20:,.0f}", how[each.overlapped]
