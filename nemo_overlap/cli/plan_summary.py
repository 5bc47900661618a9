"""A plan on one screen: the verdict, the figures, the findings, and the few settings that matter."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from nemo_overlap.cli.render import console, print_findings, print_table, table_of
from nemo_overlap.cli.run_summary import run_in_short
from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.estimate import Estimate
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan, brief
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.variables import CONNECTIONS

_MOST_SEVERE_FIRST = ("error", "warning", "note")
_LAYOUT_EXTRAS: tuple[Setting[Any], ...] = (
    *(Layout.recompute, Layout.recompute_modules, Layout.recompute_layers, Layout.offload_layers, Layout.cuda_graphs),
)


def print_summary(plan: Plan) -> None:
    out = console()
    findings = sorted(plan.findings, key=lambda finding: _MOST_SEVERE_FIRST.index(finding.level))
    if not plan.ok:
        out.print(Text.assemble(("The job cannot run", "bold red"), f": {plan.subject}.\n"))
        print_findings(findings)
        return
    out.print(Text.assemble(("The job can run", "bold green"), f": {plan.subject}.\n"))
    print_table(table_of(("", ""), _figures(plan)))
    if findings:
        out.print()
        print_findings(findings)
    out.print()
    for setting, reason in _reasons(plan):
        wrapped = textwrap.fill(f"{setting}: {reason}", out.width, subsequent_indent="    ", break_long_words=False)
        out.print(Text.assemble((setting, "cyan"), wrapped.removeprefix(setting)), soft_wrap=True)
    out.print("\nAdd --all for every setting and variable, and the parts of each estimate.")


def _figures(plan: Plan) -> Iterator[tuple[str, str]]:
    job, layout, estimate = plan.job, plan.layout, plan.predicted
    extras = [f"{each.name}={each.of(layout)}" for each in _LAYOUT_EXTRAS if each.of(layout) != each.default]
    batch = f"a step of {job.global_batch_size:,} x {job.seq_length:,} tokens"
    yield "Layout", ", ".join([str(layout), f"micro-batch {layout.micro_batch_size}", *extras, batch])
    if job.rehearsal:
        yield "Run", f"a rehearsal of {plan.schedule.max_steps:,} steps on the CPU, which has no estimates"
        return
    yield "Speed", _speed(estimate)
    yield "Memory", _memory(estimate)
    yield "Run", run_in_short(plan)


def _speed(estimate: Estimate) -> str:
    if not estimate.step:
        return "no estimate for this GPU or precision"
    if estimate.correction:
        return f"estimated from the tuned file's trials at {estimate.step}"
    doubt = ""
    if accuracy := estimate.accuracy:
        doubt = f", give or take {accuracy.p90_error:.0%}"
        if accuracy.unmeasured:
            doubt += f"; more, as it is unlike the published runs: {'; '.join(accuracy.unmeasured)}"
    return f"estimated at {estimate.step}{doubt}"


def _memory(estimate: Estimate) -> str:
    if not (memory := estimate.memory):
        return "no estimate; `nemo-overlap preflight` traces it"
    margin = f"; the plan also keeps {estimate.spare_memory_gib:g} GiB free" if estimate.spare_memory_gib else ""
    return f"estimated at {memory}{margin}"


def _reasons(plan: Plan) -> Iterator[tuple[str, str]]:
    """Gives the layout's reasons, and then for each parallelism in use what hides its traffic."""
    layout, sections = plan.layout, plan.sections()
    values = {name: value for section in sections.values() for name, value in section.items()}
    of_layout = {each.name: values[each.name] for each in settings_of(Layout) if each.parse and each.name in values}
    for why, alike in plan.by_reason(of_layout).items():
        if why.origin != "user":
            named = " ".join(f"{name}={brief(value)}" for name, value in alike.items())
            yield "layout" if len(alike) > 2 else named, why.reason
    matters: tuple[tuple[Setting[Any], bool], ...] = (
        (OverlapSettings.tp_comm_overlap, layout.tp > 1),
        (OverlapSettings.overlap_p2p_comm, layout.pp > 1),
        (ContextParallelRequest.cp_algorithm, layout.cp > 1),
        (OverlapSettings.ep_overlap, layout.ep > 1),
        (OverlapSettings.overlap_grad_reduce, layout.replicas > 1),
        (OverlapSettings.bucket_size, plan.overlap.overlap_grad_reduce),
        (OverlapSettings.defer_embedding_wgrad_compute, plan.overlap.defer_embedding_wgrad_compute),
    )
    for name in (*(setting.name for setting, applies in matters if applies), CONNECTIONS):
        if name in values:
            yield f"{name}={brief(values[name])}", plan.whys[name].reason
