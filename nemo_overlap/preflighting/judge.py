"""Holds the ranks' traces against the plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nemo_overlap.plan.estimate.memory import can_estimate, estimate_stage_memory
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.parsing.recompute_modules import module_list
from nemo_overlap.plan.records.estimate import with_head_room_gib
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.observed_config import EXPERT_KERNELS
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.recompute import useful_modules
from nemo_overlap.preflighting.result import Outcome, Preflight, RankTrace

# The collectives that show each overlap: their kind, and their operations.
_EVIDENCE = {
    OverlapSettings.tp_comm_overlap: ("tp", ("userbuffer_all_gather", "userbuffer_reduce_scatter")),
    OverlapSettings.overlap_p2p_comm: ("pp", ("send", "receive")),
    OverlapSettings.overlap_grad_reduce: ("dp", ("reduce_scatter", "all_reduce")),
    OverlapSettings.overlap_param_gather: ("dp", ("all_gather",)),
}


_BLOCKING_ANYWAY = 1  # of a stage whose warm-up and flush overlap: it waits for its first input


def _deferred(_: Plan, ranks: Sequence[RankTrace]) -> bool:
    return any(trace.deferred for trace in ranks)


def _paired(plan: Plan, ranks: Sequence[RankTrace]) -> bool:
    """In a short step, an early stage may run all its forward passes before any backward pass."""
    return any(trace.paired_passes for trace in ranks) or all(trace.stage < plan.layout.pp - 1 for trace in ranks)


def _never_blocked(_: Plan, ranks: Sequence[RankTrace]) -> bool:
    return all(trace.blocking_exchanges <= _BLOCKING_ANYWAY for trace in ranks)


_COUNTED = {
    OverlapSettings.defer_embedding_wgrad_compute: _deferred,
    OverlapSettings.ep_overlap: _paired,
    OverlapSettings.overlap_p2p_comm_warmup_flush: _never_blocked,
}


def judge(plan: Plan, outcomes: Sequence[Outcome]) -> Preflight:
    stages = sorted((outcome.trace for outcome in outcomes if outcome.trace), key=lambda trace: trace.stage)
    ranks = [_with_estimate(plan, trace) for trace in stages if trace.micro_batches]
    findings = [*plan.findings, *(finding for outcome in outcomes for finding in outcome.findings)]
    findings += _memory_findings(plan, ranks)
    findings += _weight_findings(ranks)
    if len(stages) == plan.layout.pp:  # these two need every stage's answer
        findings += _layer_findings(plan, stages)
        if ranks:
            findings += _overlap_findings(plan, ranks)
            findings += _lever_findings(plan, ranks, stages)
    return Preflight(plan, tuple(dict.fromkeys(findings)), tuple(ranks), tuple(stages))


def _with_estimate(plan: Plan, trace: RankTrace) -> RankTrace:
    job, gpu, layout = plan.job, GPUS[plan.gpu], plan.layout
    if not can_estimate(job, gpu):
        return trace
    overlaps = overlaps_in_force(job, layout, plan.overlap, plan.context)
    return replace(trace, estimated_memory_gib=estimate_stage_memory(job, gpu, layout, overlaps, trace.stage).total_gib)


def _memory_findings(plan: Plan, ranks: Sequence[RankTrace]) -> Iterator[Finding]:
    if not ranks:
        return
    fullest, memory_gib = max(ranks, key=lambda trace: trace.peak_memory_gib), GPUS[plan.gpu].memory_gib
    held = (
        f"Rank {fullest.rank} holds {fullest.peak_memory_gib:.1f} GiB at its peak, of {memory_gib} on one {plan.gpu}."
    )
    plan_warns = any(finding.code == "memory-tight" for finding in plan.findings)
    if fullest.peak_memory_gib > memory_gib:
        yield error("peak-does-not-fit", f"{held} Add recompute_layers or nodes, or see `nemo-overlap search`.")
    elif with_head_room_gib(fullest.peak_memory_gib) > memory_gib and not plan_warns:
        way_out = "If it runs out, add recompute_layers or nodes."
        yield warning("memory-tight", f"{held} Little is left for CUDA, NCCL and fragmentation. {way_out}")


def _weight_findings(ranks: Sequence[RankTrace]) -> Iterator[Finding]:
    if stale := next((trace for trace in ranks if not trace.weights_updated), None):
        names = stale.stale_weights
        which = f"{len(names)} trainable weights, such as {names[0]}" if names else "any weight"
        message = (
            f"On rank {stale.rank}, the optimizer's step does not change {which}. The job would run, and not learn "
            "them. Check the optimizer's settings, and freeze any weight that the forward pass does not use."
        )
        yield error("weights-not-updated", message)


def _layer_findings(plan: Plan, stages: Sequence[RankTrace]) -> Iterator[Finding]:
    counts = [stage.layers for stage in stages if stage.layers is not None]
    if len(counts) == len(stages) and sum(counts) < plan.job.model.layers:
        message = (
            f"The stages hold {' + '.join(map(str, counts))} = {sum(counts)} layers, and the model has "
            f"{plan.job.model.layers}. Choose pp, vp and end stages that divide the layers, and check the layer spec."
        )
        yield error("layers-missing", message)


def _overlap_findings(plan: Plan, ranks: Sequence[RankTrace]) -> Iterator[Finding]:
    for setting in (*_EVIDENCE, *_COUNTED):
        if setting.of(plan.overlap) and not _happened(setting, plan, ranks):
            message = (
                f"The plan has {setting.name}=True, and the run did not do it. Look for a callback, a plugin or a "
                "layer spec that turns it off, or set it to False."
            )
            yield error("overlap-missing", message)


def _lever_findings(plan: Plan, ranks: Sequence[RankTrace], stages: Sequence[RankTrace]) -> Iterator[Finding]:
    for lever in (*_missing_from_the_layout(plan, ranks, stages), *_missing_kernels(plan, ranks)):
        way_out = "Look for a callback, a plugin or a layer spec that overrules it."
        yield error("lever-missing", f"The plan has {lever}, and the run did not. {way_out}")


def _missing_from_the_layout(plan: Plan, ranks: Sequence[RankTrace], stages: Sequence[RankTrace]) -> Iterator[str]:
    layout, chunks = plan.layout, plan.layout.stated_chunks
    if chunks and any(each.layers not in (None, sum(chunks[each.stage :: layout.pp])) for each in stages):
        yield f"pipeline_split={layout.pipeline_split}"
    if any(trace.optimizer_instances != layout.optimizer_instances for trace in ranks):
        yield f"optimizer_instances={layout.optimizer_instances}"
    asked = set(module_list(layout.recompute_modules)) & set(useful_modules(plan.job, layout))
    built = {module for stage in stages for module in stage.recomputed}
    if layout.recompute == "selective" and plan.job.is_modelled and asked - built:
        yield f"recompute_modules={layout.recompute_modules}"


def _missing_kernels(plan: Plan, ranks: Sequence[RankTrace]) -> Iterator[str]:
    """Judges only where the ranks that were stepped hold a layer that must show them."""
    job = plan.job
    if not (job.te_layers and job.is_modelled) or job.model.dense_layers:
        return
    layers = sum(trace.layers or 0 for trace in ranks)
    in_bf16 = job.config.first_last_layers_bf16 and not any(trace.formats for trace in ranks)
    expected = job.precision.removesuffix("_current")
    if job.quantised and layers and not in_bf16 and not any(expected in trace.formats for trace in ranks):
        yield f"precision={job.precision}"
    for kernel in EXPERT_KERNELS:
        if layers and plan.recipe_settings[kernel] and not any(kernel.name in each.expert_kernels for each in ranks):
            yield f"{kernel.name}=True"


def _happened(setting: Setting[bool], plan: Plan, ranks: Sequence[RankTrace]) -> bool:
    if setting in _COUNTED:
        return _COUNTED[setting](plan, ranks)
    kind, operations = _EVIDENCE[setting]
    shown = [
        any(c.kind == kind and c.op in operations and c.overlapped is not False for c in trace.collectives)
        for trace in ranks
    ]
    if kind == "tp":
        return all(shown)
    if kind == "pp":  # in a short step, the first stage does nothing but fill the pipeline
        return any(shown)
    # Megatron cuts only the first stage into buckets, and the last bucket has nothing to hide behind.
    elements = ranks[0].gradient_elements
    return any(shown) or (elements is not None and elements < 2 * (plan.overlap.bucket_size or 0))
