"""Chooses the algorithm of context parallelism: the user's keys, then the model's config, then the fastest."""

from dataclasses import replace

from nemo_overlap.plan.context_limits import backend_errors, configured_context, own_attention_obstacle
from nemo_overlap.plan.context_options import Wish, options_for, wish_of
from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.estimate.context_choice import CLEAR_GAIN, fastest, fitting, layer_s
from nemo_overlap.plan.findings import error, note
from nemo_overlap.plan.hardware import CPU, Gpu, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.layout_rules import is_valid
from nemo_overlap.plan.ledger import YOURS, Ledger

__all__ = ["Context", "decide_context"]


def decide_context(job: Job, hardware: Hardware, layout: Layout, ledger: Ledger) -> Context:
    """Never raises: what cannot run is corrected with a warning, or left as an error in the ledger."""
    keys = ledger.request.context
    wish, gpu, stock = wish_of(keys), hardware.gpu, ledger.request.mode == "stock"
    if layout.cp <= 1:
        if wish.beyond_one_ring:
            ledger.fall_back("cp-unused", f"{wish} does nothing: CP is 1. Set cp above 1, or drop it.")
        for name in Context().values():
            ledger.explain(name, "CP is 1, so each rank has whole sequences.")
        return Context()

    has_te = hardware.transformer_engine and job.te_layers
    obstacle = own_attention_obstacle(job, gpu, layout)
    if stock and not has_te:
        way_out = "Set cp=1, or let nemo_overlap.with_overlap(recipe) supply an attention that needs none."
        message = f"CP {layout.cp} needs Transformer Engine's attention, on a GPU. {way_out}"
        ledger.findings.append(error("cp-needs-te", message))
    elif obstacle and not has_te:
        message = f"Without Transformer Engine's layers, CP {layout.cp} needs our attention, which {obstacle}, or cp=1."
        ledger.findings.append(error("cp-attention", message))
    elif obstacle and wish.needs_own_attention:
        message = f"A double ring and twin groups are turned off. They need our attention, which {obstacle}."
        ledger.fall_back("cp-attention", message)
        wish = Wish("auto" if wish.algorithm == "double_ring" else wish.algorithm, wish.ulysses)

    wish, reason = _with_config(wish, job, layout, ledger)
    options, corrections = options_for(wish, job, gpu, layout)
    for code, message in corrections:
        ledger.fall_back(code, message)
    options = [replace(option, own_attention=option.own_attention or not (has_te or stock)) for option in options]
    if len(options) > 1:
        options = fitting(job, gpu, layout, options) if is_valid(job, layout) else options[:1]
    context = fastest(job, gpu, layout, options)
    if job.knobs.cp_comm_type == "all_gather" and context.ulysses == 1 and reason and not context.own_attention:
        context = replace(context, all_gather=True)
    _remark(job, gpu, context, ledger)

    chosen = reason or _why(wish, job, gpu, layout, context, options)
    origin = "user" if reason and job.knobs.cp_comm_type else "estimated" if len(options) > 1 else "default"
    for name, value in context.values().items():
        if keys.get(name) == value and value is not None:
            ledger.explain(name, YOURS)
        elif name in ("cp_algorithm", "ulysses") or (name == "cp_window" and value):
            ledger.explain(name, chosen, origin)
        elif keys.get(name):
            ledger.explain(name, "What you set cannot run here; see the findings.", "derived")
        else:
            ledger.explain(name, "Off unless asked for: it needs our attention, which no GPU has measured.", "default")
    return context


def _with_config(wish: Wish, job: Job, layout: Layout, ledger: Ledger) -> tuple[Wish, str | None]:
    """Where no key names an algorithm, the model's config may, or NeMo's default holds. Also gives that reason."""
    kind, mode = job.knobs.cp_comm_type, ledger.request.mode
    configured, findings = configured_context(job, layout, stock=mode == "stock")
    if wish.algorithm != "auto" or wish.ulysses:
        if kind is not None and (configured is None or not wish.allows(configured)):
            message = f"model.config.cp_comm_type={kind!r} gives way to {wish}. Remove one of the two."
            ledger.fall_back("cp-comm-type", message)
        return wish, None
    ledger.findings += findings
    if configured:
        return wish._replace(ulysses=configured.ulysses), f"Your model's config has cp_comm_type={kind!r}."
    if mode != "tuned" and not wish.window:
        return wish._replace(ulysses=1), "NeMo's default, which stays unless you name another algorithm."
    return wish, None


def _remark(job: Job, gpu: Gpu, context: Context, ledger: Ledger) -> None:
    ledger.findings += backend_errors(job, context)
    if not context.own_attention:
        return
    if job.knobs.cp_comm_type == "all_gather" and not any(f.code == "cp-comm-type" for f in ledger.findings):
        message = "cp_comm_type='all_gather' becomes a ring: only Transformer Engine's attention gathers. Remove it."
        ledger.fall_back("cp-comm-type", message)
    if gpu is not CPU:
        message = (
            "Attention runs in nemo_overlap's own module, which has been tested on CPUs and never on a GPU. The "
            "estimate assumes that its kernels are as fast as Transformer Engine's."
        )
        ledger.findings.append(note("cp-own-attention", message))


def _why(wish: Wish, job: Job, gpu: Gpu, layout: Layout, context: Context, options: list[Context]) -> str:
    if len(options) == 1 and wish.algorithm == "auto" and context.algorithm == "ring" and not wish.ulysses:
        return "auto takes an all-to-all only in pre-training, on NVLink, and where the KV heads and the memory allow."
    if len(options) == 1:
        return f"What is left for {str(wish) or 'this model'} at TP {layout.tp} and CP {layout.cp}."
    chosen_s = layer_s(job, gpu, layout, context)
    others = (
        f"{_label(option)} {layer_s(job, gpu, layout, option) / chosen_s - 1:+.1%}"
        for option in options
        if option != context
    )
    margin = f" A ring stays unless beaten by {CLEAR_GAIN - 1:.0%}." if context.algorithm == "ring" else ""
    return f"Predicted time of a layer, against this choice: {', '.join(others)}.{margin}"


def _label(context: Context) -> str:
    if context.window > 1:
        return f"windows of {context.window}" + f" with ulysses={context.ulysses}" * (context.ulysses > 1)
    return f"hybrid {context.ulysses} x {context.ring}" if context.hierarchical else context.algorithm
