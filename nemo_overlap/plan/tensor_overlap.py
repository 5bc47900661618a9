"""Tensor-parallel overlap: whether Transformer Engine's userbuffers can run, and with which table."""

import math
from collections.abc import Iterator

from nemo_overlap.plan.findings import error, warning
from nemo_overlap.plan.hardware import Gpu, Hardware, relatives
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import YOURS, Ledger, Obstacle
from nemo_overlap.plan.presets import PRESETS, Preset
from nemo_overlap.plan.tables import Table, reduce_scatter_dgrads, table_errors

_KERNEL_SIZES = (2, 4, 8, 16, 32)


def decide_tensor_overlap(job: Job, hardware: Hardware, layout: Layout, ledger: Ledger) -> None:
    asked = ledger.request.settings
    obstacle = next(_obstacles(job, hardware, layout, ledger), None)
    wanted, reason = _default(job, layout, ledger)
    on = ledger.switch("tp_comm_overlap", obstacle, wanted, reason)
    # Nobody asked, but the user would expect it. Without NVLink there is nothing that they could change.
    if obstacle and obstacle.harmful and wanted and "tp_comm_overlap" not in asked and hardware.gpu.nvlink_gb_per_s:
        ledger.findings.append(warning(obstacle.code, f"TP overlap stays off, which costs speed. {obstacle.why}"))

    backend = asked.get("tp_comm_bootstrap_backend")
    never_unset = "Left unset, TE would prefer MPI whenever torch has it, however the job was launched."
    ledger.decide("tp_comm_bootstrap_backend", backend or "nccl", YOURS if backend else never_unset)
    if on and backend == "mpi" and job.launcher == "torchrun":
        message = "tp_comm_bootstrap_backend=mpi needs ranks started by MPI, and torchrun starts these. Use nccl."
        ledger.findings.append(error("mpi-under-torchrun", message))

    if not on:
        ledger.decide("tp_comm_overlap_cfg", None, "TP overlap is off.")
        return
    if (table := asked.get("tp_comm_overlap_cfg")) is None:
        table = _choose_table(job, hardware.gpu, layout, ledger)
    else:
        ledger.decide("tp_comm_overlap_cfg", table, YOURS)
        ledger.findings += table_errors(table, job)
        _warn_of_foreign_preset(table, job, hardware.gpu, layout, ledger)
    _check_rs_dgrad(table, job, ledger)


def _default(job: Job, layout: Layout, ledger: Ledger) -> tuple[bool, str]:
    ask = "tp_comm_overlap=True turns it on."
    if ledger.request.mode != "tuned":
        return False, f"Off unless asked for, as with NeMo's callback; {ask}"
    if job.deterministic:
        return False, f"Userbuffers are not known to sum in a repeatable order; {ask}"
    if job.model.experts:
        return False, f"Expert GEMMs cannot use it, and NVIDIA's runs leave it off; {ask}"
    if job.adapters or not job.model.plain:
        return False, f"Nobody has measured it for this kind of model; {ask}"
    return True, f"TP {layout.tp} with sequence parallelism inside one NVLink domain: GEMMs hide its collectives."


def _obstacles(job: Job, hardware: Hardware, layout: Layout, ledger: Ledger) -> Iterator[Obstacle]:
    tp, gpu, knobs, stock = layout.tp, hardware.gpu, job.knobs, ledger.request.mode == "stock"
    if tp < 2:
        yield Obstacle("tp-overlap-needs-tp", "TP is 1, so there is no collective to hide.")
    if not layout.sequence_parallel:
        yield Obstacle("tp-overlap-needs-sequence-parallel", "It needs sequence_parallel=True.")
    if not (hardware.transformer_engine and job.te_layers):
        yield Obstacle("tp-overlap-needs-te", "It needs Transformer Engine's layers on a GPU.")
    if knobs.multi_latent_attention:
        yield Obstacle("tp-overlap-latent-attention", "Megatron has no userbuffers for latent attention.")
    if tp not in _KERNEL_SIZES:
        why = f"Userbuffers have kernels for TP 2, 4, 8, 16 and 32; at TP {tp} none would be launched, silently."
        yield Obstacle("tp-overlap-no-kernel", why, harmful=True)
    reach = job.gpus if job.emulated else gpu.nvlink_reach(job.gpus_per_node)
    if tp > reach or (not gpu.rack_scale and job.gpus > reach and reach % tp):
        why = f"Each group of TP {tp} must lie in one NVLink domain, which here is {reach} {gpu.key} ranks. Lower tp."
        yield Obstacle("tp-overlap-beyond-nvlink", why, harmful=True)
    if hardware.split_tp_group:
        why = f"A TP group spans {hardware.split_tp_group}, which share no NVLink fabric. Use Slurm's --segment."
        yield Obstacle("tp-overlap-beyond-nvlink", why, harmful=True)
    if job.ragged_batches or knobs.variable_seq_lengths:
        why = "Userbuffers have one size, and these batches vary in length. Pad them all (pad_to_max_length)."
        yield Obstacle("tp-overlap-variable-length", why, harmful=True)
    if knobs.fp4 or (job.fp8 and knobs.fp8_recipe == "blockwise"):
        why = "Userbuffers refuse blockwise FP8 and FP4 tensors. Delayed or current scaling and MXFP8 work."
        yield Obstacle("tp-overlap-quantiser", why, harmful=True)
    if job.precision == "mxfp8" and (rows := layout.tokens_per_micro_batch(job)) % (128 * tp):
        why = f"In MXFP8 a micro-batch's {rows} tokens must divide by 128 x TP = {128 * tp}. Change seq_length."
        yield Obstacle("tp-overlap-quantiser", why, harmful=True)
    version = hardware.te_version
    if version in ((2, 0), (2, 1)):
        why = "TE 2.0 and 2.1 are reported to give wrong gradients with it (TE issue 1616). Install 2.2 or newer."
        yield Obstacle("tp-overlap-te-version", why, harmful=True)
    if job.fp8 and knobs.first_last_layers_bf16 and (stock or (version and version < (2, 8))):
        why = "FP8 with bf16 end layers needs two sets of buffers, which take TE 2.8 and CommOverlapCallback."
        yield Obstacle("tp-overlap-two-precisions", why, harmful=True)
    if stock and job.precision == "fp16":
        yield Obstacle("tp-overlap-two-precisions", "NeMo's callback makes bf16 buffers for fp16 too.", harmful=True)
    if stock and job.model_seq_length not in (None, job.seq_length):
        why = f"NeMo's callback sizes buffers for the model's {job.model_seq_length} tokens; the data has "
        yield Obstacle("seq-length-mismatch", f"{why}{job.seq_length}.", harmful=True)


def _nearest_presets(job: Job, gpu: Gpu, layout: Layout) -> list[Preset]:
    """Those for this precision that are valid here: by GPU first, as SM counts do not carry over, then by shape."""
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
    return [f"{name} {ours}" for name, (theirs, ours) in pairs.items() if theirs != ours]


def _choose_table(job: Job, gpu: Gpu, layout: Layout, ledger: Ledger) -> Table:
    presets = _nearest_presets(job, gpu, layout)
    same_width = [preset for preset in presets if preset.hidden == job.model.hidden]
    # Where NVIDIA tuned a width for another generation only, its runs on this one have no table.
    if not presets or (same_width and presets[0] not in same_width):
        table: Table = {}
        ledger.decide("tp_comm_overlap_cfg", table, "No tuned table suits this width; TE's defaults apply.", "default")
        return table
    preset = presets[0]
    table = {layer: dict(fields) for layer, fields in preset.table.items()}
    differences = _differences(preset, job, gpu, layout)
    if differences:
        reason = f"None is published for {', '.join(differences)}; the nearest is NVIDIA's for {preset}."
    else:
        reason = f"NVIDIA's table for {preset}."
    in_fp8 = [fields for fields in table.values() if fields.get("fp8_buf")]
    if in_fp8 and (differences or job.knobs.fp8_recipe not in (None, "delayed")):
        for fields in in_fp8:
            fields["fp8_buf"] = False
        reason += " Its FP8 reduce-scatter is left out: that changes the numerics, and was measured only there."
    ledger.decide("tp_comm_overlap_cfg", table, reason, "derived" if differences else "published")
    return table


def _warn_of_foreign_preset(table: Table, job: Job, gpu: Gpu, layout: Layout, ledger: Ledger) -> None:
    same = [preset for preset in PRESETS if preset.table == table]
    if same and not any(preset in same for preset in _nearest_presets(job, gpu, layout)[:1]):
        differences = ", ".join(_differences(same[0], job, gpu, layout))
        way_out = "Use with_overlap(recipe)" if ledger.request.mode == "stock" else "Drop tp_comm_overlap_cfg"
        message = f"The table is NVIDIA's for {same[0]}, but this job has {differences}. {way_out} to get the nearest."
        ledger.findings.append(warning("table-mismatch", message))


def _check_rs_dgrad(table: Table, job: Job, ledger: Ledger) -> None:
    needed, flag = bool(reduce_scatter_dgrads(table)), job.knobs.tp_comm_overlap_rs_dgrad
    if bool(flag) != needed and (flag or ledger.request.mode == "stock"):  # else our callback sets it
        message = (
            f"tp_comm_overlap_rs_dgrad={bool(flag)} disagrees with the userbuffer table, whose dgrad layers "
            f"{'overlap a reduce-scatter' if needed else 'are bulk'}. Set it to {needed}."
        )
        ledger.findings.append(error("table-conflict", message))
