"""Chooses the userbuffer table of a job that has TP overlap, or checks the user's."""

import math
from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.parsing.userbuffer_table import Table, reduce_scatter_dgrads
from nemo_overlap.plan.records.hardware import Gpu, relatives
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS, Preset

_TABLE = OverlapSettings.tp_comm_overlap_cfg


def decide_table(job: Job, gpu: Gpu, layout: Layout, decisions: Decisions) -> None:
    table = decisions.asked(_TABLE)
    if table is None:
        table = _choose_table(job, gpu, layout, decisions)
    else:
        decisions.grant(_TABLE)
        decisions.findings += table_errors(table, job)
        if decisions.whys[_TABLE.name].origin != "measured":
            _warn_of_foreign_preset(table, job, gpu, layout, decisions)
    _check_rs_dgrad(table, job, decisions)


def _nearest_presets(job: Job, gpu: Gpu, layout: Layout) -> list[Preset]:
    """Ranks the presets that are valid here: by GPU first, as SM counts do not carry over, then by shape."""
    family = relatives(gpu)

    def distance(preset: Preset) -> tuple[bool, bool, bool, float]:
        tokens = preset.micro_batch_size * preset.seq_length / (layout.micro_batch_size * job.seq_length)
        shape = abs(math.log(preset.hidden / job.model.hidden)) + abs(math.log(preset.tp / layout.tp))
        mismatches = preset.adapters != job.adapters, preset.gpu not in family, preset.hidden != job.model.hidden
        return *mismatches, shape + abs(math.log(tokens)) / 4

    usable = [
        preset
        for preset in PRESETS
        if (preset.precision == "fp8") == job.fp8
        and (job.adapters or not preset.adapters)
        and not any(table_errors(preset.table, job))
    ]
    return sorted(usable, key=distance)


def _differences(preset: Preset, job: Job, gpu: Gpu, layout: Layout) -> list[str]:
    pairs = {
        "GPU": (preset.gpu, gpu.key),
        "precision": (preset.precision, job.precision),
        "hidden": (preset.hidden, job.model.hidden),
        "TP": (preset.tp, layout.tp),
        "micro-batch": (preset.micro_batch_size, layout.micro_batch_size),
        "sequence": (preset.seq_length, job.seq_length),
    }
    return [f"{name} {of_job}" for name, (of_preset, of_job) in pairs.items() if of_preset != of_job]


def _choose_table(job: Job, gpu: Gpu, layout: Layout, decisions: Decisions) -> Table:
    presets = _nearest_presets(job, gpu, layout)
    same_width = [preset for preset in presets if preset.hidden == job.model.hidden]
    # Where NVIDIA tuned a width for another generation only, its runs on this one have no table.
    if not presets or (same_width and presets[0] not in same_width):
        table: Table = {}
        decisions.decide(_TABLE, table, "No tuned table suits this width; TE's defaults apply.", "default")
        return table
    preset = presets[0]
    table = {layer: dict(fields) for layer, fields in preset.table.items()}
    differences = _differences(preset, job, gpu, layout)
    if differences:
        reason = f"None is published for {', '.join(differences)}; the nearest is NVIDIA's for {preset}."
    else:
        reason = f"NVIDIA's table for {preset}."
    in_fp8 = [fields for fields in table.values() if fields.get("fp8_buf")]
    if in_fp8 and differences:
        for fields in in_fp8:
            fields["fp8_buf"] = False
        reason += " Its FP8 reduce-scatter is left out: that changes the numerics, and was measured only there."
    decisions.decide(_TABLE, table, reason, "derived" if differences else "published")
    return table


def _warn_of_foreign_preset(table: Table, job: Job, gpu: Gpu, layout: Layout, decisions: Decisions) -> None:
    same = [preset for preset in PRESETS if preset.table == table]
    if same and not any(preset in same for preset in _nearest_presets(job, gpu, layout)[:1]):
        differences = ", ".join(_differences(same[0], job, gpu, layout))
        way_out = "Drop tp_comm_overlap_cfg" if decisions.request.corrects else "Use with_overlap(recipe)"
        message = f"The table is NVIDIA's for {same[0]}, but this job has {differences}. {way_out} to get the nearest."
        decisions.findings.append(warning("table-mismatch", message))


def _check_rs_dgrad(table: Table, job: Job, decisions: Decisions) -> None:
    needed, flag = bool(reduce_scatter_dgrads(table)), job.config.tp_comm_overlap_rs_dgrad
    if bool(flag) != needed and (flag or not decisions.request.corrects):  # else our callback sets it
        message = (
            f"tp_comm_overlap_rs_dgrad={bool(flag)} disagrees with the userbuffer table, whose dgrad layers "
            f"{'overlap a reduce-scatter' if needed else 'are bulk'}. Set it to {needed}."
        )
        decisions.findings.append(error("table-conflict", message))


def table_errors(table: Table, job: Job) -> Iterator[Finding]:
    """Yields what is wrong with a well-formed table for this job."""

    def conflict(message: str) -> Finding:
        return error("table-conflict", f"Userbuffer table: {message}")

    two_modes = job.fp8 and job.config.first_last_layers_bf16
    for layer, fields in table.items():
        if fields["method"] == "pipeline" and job.model.hidden % fields["num_splits"]:
            yield conflict(f"{layer}.num_splits={fields['num_splits']} must divide the hidden size {job.model.hidden}.")
        if fields.get("atomic_gemm") and (not job.fp8 or two_modes):
            yield conflict(f"{layer}.atomic_gemm needs FP8 in every layer. Turn it off.")
    atomic = {name for name, fields in table.items() if fields.get("atomic_gemm") and fields["method"] != "pipeline"}
    for pair in ({"qkv_fprop", "proj_fprop"}, {"fc1_fprop", "fc2_fprop"}):
        if len(pair & atomic) == 1:
            yield conflict(f"an atomic ring_exchange must be on both of {' and '.join(sorted(pair))}, or on neither.")
    for layer in reduce_scatter_dgrads(table):
        if (wgrad := layer.replace("dgrad", "wgrad")) in table:
            yield conflict(f"{layer} is not bulk, so {wgrad} must have no entry. Remove it.")
        if two_modes:
            yield conflict(f"{layer} must be bulk when the first and last layers stay in bf16.")
