"""The one function behind `explain`, `check`, a dry run, submission, the boot stage and the callback."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from nemo_overlap.plan import capacity
from nemo_overlap.plan.companions import decide_companions
from nemo_overlap.plan.context import Context, decide_context
from nemo_overlap.plan.data_overlap import decide_data_overlap
from nemo_overlap.plan.environment import decide_environment
from nemo_overlap.plan.estimate import step_time
from nemo_overlap.plan.estimate.memory import estimate_memory
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.findings import error, note
from nemo_overlap.plan.hardware import CPU, GPUS, Gpu, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.job_rules import hardware_findings, setting_findings
from nemo_overlap.plan.keys import SETTING_KEYS
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.layout_rules import layout_errors
from nemo_overlap.plan.ledger import Ledger
from nemo_overlap.plan.pipeline_overlap import decide_deferral, decide_p2p
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.repairs import decide_repairs
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.tensor_overlap import decide_tensor_overlap
from nemo_overlap.plan.variants import choose_layout


def rehearsal_hardware(job: Job | None) -> Hardware:
    return Hardware(CPU, transformer_engine=bool(job and job.emulated))


def resolve(job: Job, hardware: Hardware, request: Request, advise: bool = True) -> Plan:
    """Never raises for a bad job: its findings say what is wrong. `advise` spends searches on finding a way out."""
    gpu, ledger = hardware.gpu, Ledger(request)
    ledger.findings += hardware_findings(job, gpu)
    choice = choose_layout(job, gpu, ledger)
    layout = choice.layout
    problems = list(layout_errors(job, layout))
    if choice.found or request.layout:  # otherwise they would describe a layout that nobody asked for
        ledger.findings += problems
    unmatched = not choice.found and (problems or not request.layout)
    if unmatched:
        pinned = " ".join(f"{name}={value}" for name, value in request.layout.items())
        message = (
            f"No layout{f' with {pinned}' if pinned else ''} is valid for {job.gpus} GPUs and a global batch of "
            f"{job.global_batch_size}, and fits in the {gpu.memory_gib:.0f} GiB of one {gpu.key}."
        )
        advice = capacity.what_would_work(job, gpu, request.layout) if advise else ""
        ledger.findings.append(error("no-layout", f"{message} {advice}".strip()))
    _explain_fixed_values(job, ledger)

    companions = decide_companions(job, layout, ledger)
    companions |= decide_repairs(_with_knobs(job, companions), layout, ledger)
    complete = _with_knobs(job, companions)
    decide_tensor_overlap(complete, hardware, layout, ledger)
    context = decide_context(complete, hardware, layout, ledger)
    decide_p2p(complete, layout, ledger)
    decide_data_overlap(complete, gpu, layout, ledger)
    decide_deferral(complete, hardware, layout, ledger)
    decide_environment(hardware, layout, job, ledger)
    ledger.findings += setting_findings(complete, layout)

    estimate: dict[str, Any] = dict.fromkeys(("tokens_per_s_per_gpu", "step_s", "mfu", "peak_memory_gib"))
    if not (problems or unmatched) and gpu.supports(job.precision) and capacity.can_estimate(job, gpu):
        estimate |= _estimate(job, gpu, layout, context, ledger, advise)
    return Plan(
        job=job,
        gpu=gpu.key,
        layout=layout,
        settings={name: ledger.settings[name] for name in SETTING_KEYS},
        context=context,
        companions=companions,
        env=ledger.env,
        reasons=ledger.reasons,
        origins=ledger.origins,
        findings=tuple(ledger.findings),
        estimate=estimate,
    )


def resolve_before_launch(job: Job, request: Request, inherited_env: Mapping[str, str] | None = None) -> Plan:
    """The plan as a login node sees it: for the job's GPU or, with `auto`, for the first known GPU that can run it."""
    if job.rehearsal:
        return resolve(job, rehearsal_hardware(job), request)
    if job.gpu != "auto":
        return resolve(job, Hardware(GPUS[job.gpu], inherited_env=inherited_env or {}), request)

    nodes = [Hardware(gpu, inherited_env=inherited_env or {}) for gpu in GPUS.values()]
    plans = [resolve(job, node, request, advise=False) for node in nodes]
    unable: dict[str, list[str]] = {}
    for plan in plans:
        if not plan.ok:
            unable.setdefault(next(f.code for f in plan.findings if f.level == "error"), []).append(plan.gpu)
    names = "; ".join(f"{', '.join(gpus)} ({code})" for code, gpus in unable.items())
    if able := next((plan for plan in plans if plan.ok), None):
        message = f"The compute node will choose for its own GPU; this plan is for {able.gpu}."
        remark = note("gpu-auto", f"{message} The job cannot run on {names}." if unable else message)
        return replace(able, findings=(*able.findings, remark))
    first = resolve(job, nodes[0], request)
    return replace(first, findings=(*first.findings, error("no-gpu-can-run", f"No known GPU can run this: {names}.")))


def _with_knobs(job: Job, values: Mapping[str, Any]) -> Job:
    return replace(job, knobs=replace(job.knobs, **values))


def _explain_fixed_values(job: Job, ledger: Ledger) -> None:
    fixed = "Fixed at submission, so that the GPU type never changes the training."
    ledger.explain("gpus", f"{job.num_nodes} nodes x {job.gpus_per_node}.")
    del ledger.origins["gpus"]
    ledger.explain("dp", "GPUs / (TP x PP x CP).")
    ledger.explain("seq_length", fixed)
    ledger.explain("precision", fixed)
    follows = f"{job.samples_per_gpu:g} samples for each GPU. " if job.samples_per_gpu else ""
    ledger.explain("global_batch_size", follows + fixed)
    reason = "Gradients are reduced in 16 bits, as in NVIDIA's runs; grad_reduce_in_fp32=True changes that."
    ledger.explain("grad_reduce_in_fp32", fixed if job.grad_reduce_in_fp32 else reason)


def _estimate(job: Job, gpu: Gpu, layout: Layout, context: Context, ledger: Ledger, advise: bool) -> dict[str, Any]:
    overlaps = overlaps_in_force(job, layout, ledger.settings, context)
    memory = estimate_memory(job, gpu, layout, overlaps)
    ledger.findings += capacity.memory_findings(job, gpu, memory, advise)
    estimate: dict[str, Any] = {"peak_memory_gib": memory.total_gib, "memory_gib": asdict(memory)}
    estimate["memory_with_head_room_gib"] = memory.with_head_room_gib
    if step := step_time.estimate_step(job, gpu, layout, overlaps):
        estimate |= {
            "tokens_per_s_per_gpu": step.tokens_per_s_per_gpu,
            "step_s": step.step_s,
            "mfu": step.mfu,
            "step_parts_s": step.parts,
            "communication_s": step.total_s,
            "exposed_communication_s": step.exposed_s,
            "median_error": step_time.MEDIAN_ERROR,
            "p90_error": step_time.P90_ERROR,
        }
    return estimate
