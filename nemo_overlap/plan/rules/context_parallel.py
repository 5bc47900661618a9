"""Chooses the algorithm of context parallelism: the user's keys, then the model's config, then the fastest."""

from dataclasses import replace
from typing import Any

from nemo_overlap.plan.estimate.context_choice import CLEAR_GAIN, fastest, layer_s
from nemo_overlap.plan.estimate.margin import with_shrinking_margins
from nemo_overlap.plan.estimate.memory import estimate_memory, keeps_margin
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.findings import error, note
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan, ContextParallelRequest
from nemo_overlap.plan.records.hardware import CPU, Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Why
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.context_limits import (
    algorithm_error,
    backend_errors,
    comm_type_findings,
    configured_context,
    own_attention_obstacle,
)
from nemo_overlap.plan.rules.context_options import Options, allows, options_for
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.layout_validity import is_valid


def decide_context(job: Job, hardware: Hardware, layout: Layout, decisions: Decisions) -> ContextParallelPlan:
    """Chooses the algorithm. What cannot run is corrected with a warning, or reported as an error."""
    asked, gpu = decisions.request.context_parallel, hardware.gpu
    if layout.cp <= 1:
        if asked.beyond_one_ring:
            decisions.fall_back("cp-unused", f"{asked} does nothing: CP is 1. Set cp above 1, or drop it.")
        for setting in settings_of(ContextParallelRequest):
            decisions.explain(setting, "CP is 1, so each rank has whole sequences.")
        return ContextParallelPlan()

    has_te = hardware.transformer_engine and job.te_layers
    asked = _within_attentions_limits(asked, job, gpu, layout, has_te, decisions)
    asked, settled_by = _with_config(asked, job, layout, decisions)
    options, corrections = options_for(asked, job, gpu, layout)
    for code, message in corrections:
        decisions.fall_back(code, message)
    if not has_te and decisions.request.corrects:
        options = [replace(option, own_attention=True) for option in options]
    if len(options) > 1:
        options = _fitting(job, gpu, layout, options, decisions) if is_valid(job, layout) else options[:1]
    context = fastest(job, gpu, layout, options)
    if job.config.cp_comm_type == "all_gather" and context.ulysses == 1 and settled_by and not context.own_attention:
        context = replace(context, all_gather=True)
    if problem := algorithm_error(job, layout, context):
        decisions.findings.append(problem)
    _remark(job, gpu, context, decisions)

    by_rule = Why(_reason(asked, job, gpu, layout, context, options), "estimated" if len(options) > 1 else "default")
    _explain(context, settled_by or by_rule, decisions)
    return context


def _within_attentions_limits(
    asked: ContextParallelRequest, job: Job, gpu: Gpu, layout: Layout, has_te: bool, decisions: Decisions
) -> ContextParallelRequest:
    """Returns the request without what only our attention can do, if that attention cannot run here."""
    obstacle = own_attention_obstacle(job, gpu, layout)
    if not has_te and not decisions.request.corrects:
        way_out = "Set cp=1, or let nemo_overlap.with_overlap(recipe) supply an attention that needs none."
        message = f"CP {layout.cp} needs Transformer Engine's attention, on a GPU. {way_out}"
        decisions.findings.append(error("cp-needs-te", message))
    elif obstacle and not has_te:
        message = f"Without Transformer Engine's layers, CP {layout.cp} needs our attention, which {obstacle}, or cp=1."
        decisions.findings.append(error("cp-attention", message))
    elif obstacle and asked.needs_own_attention:
        message = f"A double ring and cp_send_recv_overlap are turned off. They need our attention, which {obstacle}."
        decisions.fall_back("cp-attention", message)
        if asked.cp_algorithm == "double_ring":
            return ContextParallelRequest(ulysses=asked.ulysses)
        return ContextParallelRequest(asked.cp_algorithm, asked.ulysses)
    return asked


def _with_config(
    asked: ContextParallelRequest, job: Job, layout: Layout, decisions: Decisions
) -> tuple[ContextParallelRequest, Why | None]:
    """Fills in the algorithm that no key names, from the model's config or the framework's default, and says which."""
    kind, configured = job.config.cp_comm_type, configured_context(job, layout)
    if asked.cp_algorithm != "auto" or asked.ulysses:
        if kind is not None and (configured is None or not allows(asked, configured)):
            message = f"model.config.cp_comm_type={kind!r} gives way to {asked}. Remove one of the two."
            decisions.fall_back("cp-comm-type", message)
        return asked, None
    decisions.findings += comm_type_findings(job, layout, decisions.request)
    if configured:
        why = Why(f"Your model's config has cp_comm_type={kind!r}.", "user")
        return replace(asked, ulysses=configured.ulysses), why
    if not decisions.request.tunes and not asked.cp_window:
        return replace(asked, ulysses=1), nemo_quirks.RING_WHY
    return asked, None


def _fitting(job: Job, gpu: Gpu, layout: Layout, options: Options, decisions: Decisions) -> Options:
    """Keeps the options that fit, if any do. An all-to-all holds more than the ring that the layout was chosen for."""
    tp = decisions[OverlapSettings.tp_comm_overlap]
    peaks = [estimate_memory(job, gpu, layout, Overlaps(tp=tp, context=option)) for option in options]
    for lenient in with_shrinking_margins(job, gpu):
        if kept := [option for option, peak in zip(options, peaks, strict=True) if keeps_margin(lenient, gpu, peak)]:
            return kept
    return options


def _explain(context: ContextParallelPlan, chosen: Why, decisions: Decisions) -> None:
    follow_the_choice: list[Setting[Any]] = [ContextParallelRequest.cp_algorithm, ContextParallelRequest.ulysses]
    if context.window > 1:
        follow_the_choice.append(ContextParallelRequest.cp_window)
    in_force = context.values()
    for setting in settings_of(ContextParallelRequest):
        asked = decisions.asked(setting)
        if asked is not None and asked == in_force[setting.name]:
            decisions.explain(setting, *decisions.request.pins.why(setting))
        elif setting in follow_the_choice:
            decisions.explain(setting, *chosen)
        elif asked:
            decisions.explain(setting, "What you set cannot run here; see the findings.", "derived")
        else:
            reason = "Off unless asked for: it needs our attention, which no GPU has measured."
            decisions.explain(setting, reason, "default")


def _remark(job: Job, gpu: Gpu, context: ContextParallelPlan, decisions: Decisions) -> None:
    decisions.findings += backend_errors(job, context)
    if not context.own_attention:
        return
    if job.config.cp_comm_type == "all_gather" and not any(f.code == "cp-comm-type" for f in decisions.findings):
        message = "cp_comm_type='all_gather' becomes a ring: only Transformer Engine's attention gathers. Remove it."
        decisions.fall_back("cp-comm-type", message)
    if gpu is not CPU:
        message = (
            "Attention runs in nemo_overlap's own module, whose kernels have been tested on one GPU, and never across "
            "several. The estimate assumes that its kernels are as fast as Transformer Engine's."
        )
        decisions.findings.append(note("cp-own-attention", message))


def _reason(
    asked: ContextParallelRequest, job: Job, gpu: Gpu, layout: Layout, context: ContextParallelPlan, options: Options
) -> str:
    if len(options) == 1 and asked.cp_algorithm == "auto" and context.algorithm == "ring" and not asked.ulysses:
        return "A ring is used, because an all-to-all needs pre-training, NVLink, enough KV heads and enough memory."
    if len(options) == 1:
        return f"It is the only value that works for {str(asked) or 'this model'} at TP {layout.tp} and CP {layout.cp}."
    chosen_s = layer_s(job, gpu, layout, context)
    others = (
        f"{_label(option)} {layer_s(job, gpu, layout, option) / chosen_s - 1:+.1%}"
        for option in options
        if option != context
    )
    margin = f" A ring is kept unless another gains {CLEAR_GAIN - 1:.0%}." if context.algorithm == "ring" else ""
    return f"A layer's predicted time with the other algorithms: {', '.join(others)}.{margin}"


def _label(context: ContextParallelPlan) -> str:
    if context.window > 1 and context.ulysses > 1:
        return f"windows of {context.window} with ulysses={context.ulysses}"
    if context.window > 1:
        return f"windows of {context.window}"
    return f"hybrid {context.ulysses} x {context.ring}" if context.hierarchical else context.algorithm
