"""The lists that commands print: recipes, a node, the layouts of a search, and the trials of a dry run."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from nemo_overlap.cli.render import console, print_findings, print_table, table_of
from nemo_overlap.node.binding import as_ranges
from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.recipe import HF_RECIPE, Recipe

if TYPE_CHECKING:
    from nemo_overlap.tuning.preview import Preview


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
