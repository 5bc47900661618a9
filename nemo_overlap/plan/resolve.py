"""The one function behind `explain`, `check`, a dry run, submission, the boot stage and the callback."""

from collections.abc import Mapping

from nemo_overlap.plan.blend import blend_findings
from nemo_overlap.plan.estimate.accuracy import accuracy_for
from nemo_overlap.plan.estimate.margin import spare_gib, with_asked_margin_only
from nemo_overlap.plan.estimate.memory import can_estimate, estimate_memory, fits
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.estimate.run import estimate_run
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.findings import Finding, error, note
from nemo_overlap.plan.measured import resolve_tuned, tunings_of, with_measured_pins
from nemo_overlap.plan.records.estimate import Estimate
from nemo_overlap.plan.records.hardware import CPU, GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.rules.bridge_quirks import in_bridges_words
from nemo_overlap.plan.rules.context_parallel import decide_context
from nemo_overlap.plan.rules.data_overlap import decide_data_overlap, keep_nemos_bucket_if_faster
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.environment import decide_environment
from nemo_overlap.plan.rules.further_overlaps import decide_further_overlaps
from nemo_overlap.plan.rules.host_memory import host_memory_findings
from nemo_overlap.plan.rules.job_checks import hardware_findings, option_findings, setting_findings
from nemo_overlap.plan.rules.layout_validity import layout_errors
from nemo_overlap.plan.rules.pipeline_overlap import decide_deferral, decide_p2p
from nemo_overlap.plan.rules.quantised import quantised_findings
from nemo_overlap.plan.rules.recipe_settings import decide_recipe_settings
from nemo_overlap.plan.rules.repairs import decide_repairs
from nemo_overlap.plan.rules.schedule import decide_schedule
from nemo_overlap.plan.rules.tensor_overlap import decide_tensor_overlap
from nemo_overlap.plan.search.advice import NOTHING_HELPS, way_to_a_layout
from nemo_overlap.plan.search.batch_size import batch_findings
from nemo_overlap.plan.search.capacity import memory_findings
from nemo_overlap.plan.search.layout_choice import choose_layout


def rehearsal_hardware(job: Job | None) -> Hardware:
    return Hardware(CPU, transformer_engine=bool(job and job.emulated))


def resolve(job: Job, hardware: Hardware, request: Request, advise: bool = True) -> Plan:
    """Makes the plan. For a bad job its findings say what is wrong, and `advise` spends searches on a way out."""
    if request.pins[RunOptions.tuned] is not None:
        return resolve_tuned(job, hardware, request, lambda job, request: _plan(job, hardware, request, advise))
    return in_bridges_words(_plan(job, hardware, request, advise))


def _plan(job: Job, hardware: Hardware, request: Request, advise: bool) -> Plan:
    request = with_measured_pins(request)
    plan = _resolve(job, hardware, request, advise, layout_keeps_margin=True)
    if plan.ok or job.spare_memory_gib is not None or not plan.predicted.spare_memory_gib:
        return plan
    # A margin that nobody asked for must refuse no job, and the layout that keeps it may clash with another request.
    tighter = _resolve(job, hardware, request, advise, layout_keeps_margin=False)
    return tighter if tighter.ok else plan


def _resolve(job: Job, hardware: Hardware, request: Request, advise: bool, layout_keeps_margin: bool) -> Plan:
    gpu, decisions = hardware.gpu, Decisions(request)
    job = job.configured_with(request.pins)
    decisions.findings += hardware_findings(job, gpu)
    decisions.whys["gpus"] = Why(f"{job.num_nodes} nodes x {job.gpus_per_node}.")
    for_layout = job if layout_keeps_margin else with_asked_margin_only(job)
    layout, layout_works = _decide_layout(for_layout, hardware, decisions, advise)
    _explain_fixed_values(job, decisions)

    decide_recipe_settings(job, layout, decisions)
    decide_repairs(job.configured_with(decisions.as_pins()), layout, decisions)
    recipe_settings = decisions.as_pins().only(settings_of(ObservedConfig))
    configured = job.configured_with(recipe_settings)
    decide_tensor_overlap(configured, hardware, layout, decisions)
    context = decide_context(configured, hardware, layout, decisions)
    decide_p2p(layout, decisions)
    decide_data_overlap(configured, gpu, layout, decisions)
    decide_further_overlaps(configured, gpu, layout, context, decisions, priced=layout_works)
    decide_deferral(configured, hardware, layout, context, decisions)
    if not job.recipe and layout_works:
        keep_nemos_bucket_if_faster(configured, gpu, layout, context, decisions)
    decide_environment(hardware, layout, job, decisions)
    decisions.findings += setting_findings(configured, layout, context)
    decisions.findings += quantised_findings(configured, gpu, layout)
    decisions.findings += option_findings(request.pins)
    decisions.findings += batch_findings(job, hardware, request, advise)
    overlap = decisions.overlap_settings()
    schedule = decide_schedule(job, decisions)

    estimate = Estimate()
    if layout_works and gpu.supports(job.precision) and can_estimate(job, gpu):
        overlaps = overlaps_in_force(job, layout, overlap, context)
        memory = estimate_memory(job, gpu, layout, overlaps)
        decisions.findings += memory_findings(job, hardware, request, memory, advise)
        step = estimate_step(job, gpu, layout, overlaps)
        estimate = Estimate(memory, step, accuracy_for(job, gpu), spare_gib(job, gpu))
    return Plan(
        job=job,
        gpu=gpu.key,
        layout=layout,
        overlap=overlap,
        context=context,
        schedule=schedule,
        recipe_settings=recipe_settings,
        env=decisions.env,
        whys=decisions.whys,
        findings=tuple(decisions.findings),
        predicted=estimate,
        run=estimate_run(configured, layout, schedule, request.pins.laid_over(RunOptions()), estimate.step),
    )


def resolve_before_launch(job: Job, request: Request, inherited_env: Mapping[str, str] | None = None) -> Plan:
    """Makes the plan as a login node sees it: for the job's GPU or, with `auto`, the first that can run it."""
    blend = blend_findings(request.pins[RunOptions.data_path])
    plan = _for_the_jobs_gpu(job, request, inherited_env).with_findings(*blend)
    if job.is_modelled or job.rehearsal:
        return plan.with_findings(*host_memory_findings(plan))
    message = "There is no estimate for this kind of model, adapter or optimizer, so its memory went unchecked."
    return plan.with_findings(note("memory-unchecked", f"{message} nemo_overlap.preflight(recipe, gpu=...) traces it."))


def _for_the_jobs_gpu(job: Job, request: Request, inherited_env: Mapping[str, str] | None) -> Plan:
    if job.rehearsal:
        return resolve(job, rehearsal_hardware(job), request)
    if job.gpu != "auto":
        return resolve(job, Hardware(GPUS[job.gpu], inherited_env=inherited_env or {}), request)

    nodes = [Hardware(gpu, inherited_env=inherited_env or {}) for gpu in GPUS.values()]
    tuned_on = {tuning.gpu for tuning in tunings_of(request)}
    nodes.sort(key=lambda node: node.gpu.key not in tuned_on)  # the job is likely to land there again
    if _has_a_bad_schedule(job, request):  # no GPU is to blame
        return resolve(job, nodes[0], request)
    plans: list[Plan] = []
    for node in nodes:
        plans.append(_plan_that_tells(with_asked_margin_only(job), node, request, plans))
    unable: dict[str, list[str]] = {}
    for plan in plans:
        if not plan.ok:
            first_error = next(finding for finding in plan.findings if finding.level == "error")
            unable.setdefault(first_error.code, []).append(plan.gpu)
    names = "; ".join(f"{', '.join(gpus)} ({code})" for code, gpus in unable.items())
    if able_node := next((node for node, plan in zip(nodes, plans, strict=True) if plan.ok), None):
        able = resolve(job, able_node, request)
        message = f"The compute node will choose for its own GPU; this plan is for {able.gpu}."
        return able.with_findings(note("gpu-auto", f"{message} The job cannot run on {names}." if unable else message))
    advised = resolve(job, nodes[0], request)
    which = f": {names}" if len(unable) > 1 else ", each for the same reason"
    return advised.with_findings(error("no-gpu-can-run", f"No known GPU can run this{which}."))


def _has_a_bad_schedule(job: Job, request: Request) -> bool:
    decisions = Decisions(request)
    decide_schedule(job.configured_with(request.pins), decisions)
    return any(finding.level == "error" for finding in decisions.findings)


def _plan_that_tells(job: Job, node: Hardware, request: Request, earlier: list[Plan]) -> Plan:
    """Shows whether the job can run. A search may take half a second, so other GPUs' layouts are tried first."""
    for layout in dict.fromkeys(plan.layout for plan in earlier if plan.ok and (job.variants or job.searches)):
        pinned = request.with_fallbacks(Pins.from_record(layout, SET_BY_USER).only(settings_of(Layout)).without_none())
        plan = resolve(job, node, pinned, advise=False)
        if plan.ok and plan.predicted.memory and fits(plan.predicted.memory, node.gpu):
            return plan
    return resolve(job, node, request, advise=False)


def _decide_layout(job: Job, hardware: Hardware, decisions: Decisions, advise: bool) -> tuple[Layout, bool]:
    """Returns the layout, and whether it is one that can run."""
    request, choice = decisions.request, choose_layout(job, hardware, decisions)
    problems = list(layout_errors(job, choice.layout))
    if choice.found or request.layout:  # otherwise they would describe a layout that nobody asked for
        decisions.findings += problems
    if not choice.found and (problems or not request.layout):
        decisions.findings.append(_no_layout(job, hardware, request, advise))
        return choice.layout, False
    return choice.layout, not problems


def _no_layout(job: Job, hardware: Hardware, request: Request, advise: bool) -> Finding:
    gpu, pins = hardware.gpu, request.layout.without_none()
    gpus = "one GPU" if job.gpus == 1 else f"{job.gpus} GPUs"
    message = (
        f"No layout{f' with {pins}' if pins else ''} for {gpus} and a global batch of "
        f"{job.global_batch_size} is both valid and small enough for the {gpu.memory_gib:.0f} GiB of one {gpu.key}."
    )
    if advise:
        message += f" {way_to_a_layout(job, hardware, request) or NOTHING_HELPS}"
    return error("no-layout", message)


def _explain_fixed_values(job: Job, decisions: Decisions) -> None:
    fixed = "Fixed at submission, so that the GPU type never changes the training."
    follows = f"{job.samples_per_gpu:g} samples for each GPU. " if job.samples_per_gpu else ""
    in_16_bits = "Gradients are reduced in 16 bits, as in NVIDIA's runs; grad_reduce_in_fp32=True changes that."
    decisions.whys["dp"] = Why("GPUs / (TP x PP x CP).")
    pins = decisions.request.pins
    for setting, reason in (
        (Job.seq_length, fixed),
        (Job.precision, fixed),
        (Job.global_batch_size, follows + fixed),
        (Job.grad_reduce_in_fp32, fixed if job.grad_reduce_in_fp32 else in_16_bits),
    ):
        if setting in pins and not pins.set_by_user(setting):
            decisions.explain(setting, *pins.why(setting))
        else:
            decisions.explain(setting, reason)
