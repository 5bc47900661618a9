"""What a resumed run keeps from its record. Everything else is resolved afresh, for the GPU that it now has."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from nemo_overlap.plan.findings import error, note, warning
from nemo_overlap.plan.hardware import Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import only
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.resolve import resolve

_IN_THE_JOB = ("global_batch_size", "seq_length", "precision", "grad_reduce_in_fp32")
MATHEMATICS = (*_IN_THE_JOB, "seed", "data_path", "tokenizer", "token_dropping", "max_steps", "lr")
# Megatron's checkpoint holds optimizer state as it lies in the buckets of one layout. Only DP may change.
LAYOUT_OF_STATE = ("tp", "pp", "vp", "cp", "ep", "etp", "fsdp", "embedding_as_layer", "loss_as_layer")
SETTINGS_OF_STATE = ("overlap_grad_reduce", "bucket_size")

Kept = Mapping[str, Mapping[str, Any]]  # "mathematics", "layout" and "settings", each by key


def kept_mathematics(job: Job, kept: Kept) -> dict[str, Any]:
    """The keys that hold for the resumed run, because the user has not set them."""
    keys = only(kept["mathematics"], (key for key in MATHEMATICS if key not in job.pinned))
    return {key: value for key, value in keys.items() if value != "fp32"}  # a rehearsal's default, which no key names


def resolve_resumed(job: Job, hardware: Hardware, request: Request, kept: Kept | None) -> Plan:
    if kept is None:
        return resolve(job, hardware, request)
    mathematics = kept_mathematics(job, kept) if job.recipe else {}
    job = replace(job, samples_per_gpu=None, **only(mathematics, _IN_THE_JOB))
    if mathematics.get("token_dropping"):
        job = replace(job, knobs=replace(job.knobs, moe_pad_expert_input_to_capacity=True))
    findings = [
        warning("mathematics-changed", f"The run had {key}={before}, and continues with your {getattr(job, key)}.")
        for key, before in only(kept["mathematics"], _IN_THE_JOB).items()
        if getattr(job, key) != before
    ]

    # A fully reshardable checkpoint does not depend on any of these.
    bound = not job.knobs.ckpt_optim_fully_reshardable and job.distributed_optimizer
    layout = only(kept["layout"], LAYOUT_OF_STATE) if bound else {}
    settings = only(kept["settings"], SETTINGS_OF_STATE) if bound else {}
    plan = resolve(
        job, hardware, replace(request, layout=layout | request.layout, settings=settings | request.settings)
    )

    now = asdict(plan.layout) | plan.settings
    if changed := [
        f"{key}={now[key]} (it was {value})" for key, value in (layout | settings).items() if now[key] != value
    ]:
        message = (
            f"The checkpoint's optimizer state cannot be loaded with {', '.join(changed)}. Go back to those values "
            "(DP x CP must stay above 1 for overlap), or start a run under another name with restore_from."
        )
        findings.append(error("cannot-resume", message))
    elif not plan.ok:
        message = (
            f"To resume, the run must keep its layout and its global batch of {job.global_batch_size}, and they do not "
            f"work on {job.gpus} {plan.gpu}. Nothing was changed. Use more nodes, or the GPUs that it had."
        )
        findings.append(error("cannot-resume", message))
    else:
        findings.append(note("resumed", "There is a checkpoint, so the run keeps what its record says."))

    names = [key for key in (*mathematics, *layout, *settings) if key in plan.reasons]
    names = [key for key in names if key not in request.layout and key not in request.settings]
    return replace(
        plan,
        reasons=plan.reasons | dict.fromkeys(names, "Kept from the run's record."),
        origins=plan.origins | dict.fromkeys(names, "record"),
        findings=(*plan.findings, *findings),
    )


def save_lead_s(job: Job) -> int:
    """How long before its time is up a job starts to save: twice what its checkpoint should take, and a minute.

    The rates are assumptions about a busy parallel file system, not measurements.
    """
    checkpoint_gb = 14 * job.model.parameters / 1e9  # 16-bit weights, and fp32 weights and two moments
    return round(60 + 2 * checkpoint_gb / min(0.5 * job.num_nodes, 10))
