"""Gives a job what `nemo-overlap tune` measured: the result for its GPU and size, and a corrected estimate."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_overlap.plan.estimate.run import estimate_run
from nemo_overlap.plan.findings import Finding, error, note, printable, warning
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import MEMORY_SAVERS, Layout
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan, brief
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.tuned_file import TunedFile
from nemo_overlap.plan.records.tuning import DEFAULT, SHARDING, Candidate, Tuning, work_of
from nemo_overlap.plan.search.layout_choice import FOR_THE_REHEARSAL

Resolver = Callable[[Job, Request], Plan]
_NEIGHBOURLY = 4  # times more or fewer GPUs, and samples for each
_TUNE_IT = "Tune this job too, into the same file, or drop tuned."


def with_candidate(request: Request, keys: dict[str, Any], env: dict[str, str], reason: str) -> Request:
    """Returns the request with a candidate's values, wherever it has none of its own."""
    return replace(request, measured={"keys": keys, "env": env, "reason": reason})


def with_measured_pins(request: Request) -> Request:
    if request.measured is None:
        return request
    measured = Pins.named(request.measured["keys"], Why(request.measured["reason"], "measured"))
    own = firm_pins(request)
    if any(own[saver] != measured[saver] for saver in MEMORY_SAVERS if saver in own):  # they only make sense together
        measured = measured.without([*MEMORY_SAVERS, Layout.cuda_graphs])
    return replace(request, pins=request.pins | measured | own)


def firm_pins(request: Request) -> Pins:
    """Returns the pins that a measurement does not replace."""
    firm = [name for name, why in request.pins.whys.items() if why != FOR_THE_REHEARSAL]
    return Pins({name: request.pins.by_name[name] for name in firm}, {name: request.pins.whys[name] for name in firm})


def tunings_of(request: Request) -> list[Tuning]:
    stored = request.pins[RunOptions.tuned]
    return TunedFile.from_dict(stored).tunings if stored else []


def resolve_tuned(job: Job, hardware: Hardware, request: Request, resolve: Resolver) -> Plan:
    """Makes the plan of a job that has the key `tuned`. `resolve` makes one without looking at that key."""
    configured = job.configured_with(request.pins)
    tunings = sorted(tunings_of(request), key=lambda each: _distance(each, configured, hardware))
    if not tunings:
        return resolve(job, request).with_findings(_unused(request, f"it holds no result yet. {_TUNE_IT}"))
    tuning = tunings[0]
    if difference := _difference(tuning, configured, hardware):
        return resolve(job, request).with_findings(_unused(request, f"{difference}. {_TUNE_IT}"))

    untuned = functools.cache(lambda: resolve(job, request))
    objections = []
    for result in tunings:  # tunings with other keys may each have one for this job, and the fastest comes first
        if result.size != _size_of(job) or _difference(result, configured, hardware):
            break
        if not (objection := _clash(result.candidate(result.chosen), request)):
            plan = resolve(job, _with_result(request, result))
            if not (objection := _harm(plan, untuned, request)):
                return _as_measured(plan, result, request, resolve)
        objections.append(objection)
    sizes = f"{_described(*tuning.size)}, and this job has {_described(*_size_of(job))}"
    unused = objections[0] if objections else _unused(request, f"its nearest result is for {sizes}. {_TUNE_IT}")
    return _corrected_by_layouts(untuned(), tuning, request, resolve).with_findings(unused)


def _harm(plan: Plan, untuned: Callable[[], Plan], request: Request) -> Finding | None:
    """Finds what would be wrong with the job because of the result. A benchmark's may leave a real run no margin."""
    for finding in plan.findings:
        if finding.level == "error":
            return _unused(request, f"with its result the job could not run: {finding.message} {_TUNE_IT}")
        if finding.code == "spare-memory" and all(each.code != finding.code for each in untuned().findings):
            cause = "its result leaves less spare memory than a run that saves should have."
            return _unused(request, f"{cause} Tune with this job's keys, or accept that with spare_memory_gib=0.")
    return None


def _size_of(job: Job) -> tuple[int, int, int]:
    return job.num_nodes, job.gpus_per_node, job.global_batch_size


def _described(nodes: int, gpus_per_node: int, batch: int) -> str:
    return f"{nodes} x {gpus_per_node} GPUs with a global batch of {batch}"


def _distance(tuning: Tuning, job: Job, hardware: Hardware) -> tuple[Any, ...]:
    """Orders the results from the one that applies, or that is nearest to applying."""
    other_work = len(_differing(tuning.work, work_of(job)))
    differs = bool(_difference(tuning, job, hardware))
    return (
        differs,
        other_work,
        tuning.gpu != hardware.gpu.key,
        tuning.size != _size_of(job),
        _scale(tuning, job),
        tuning.step_s or math.inf,
    )


def _scale(tuning: Tuning, job: Job) -> float:
    """Tells by what factor the GPUs, or the samples for each, are more or fewer than those measured."""
    gpus = tuning.num_nodes * tuning.num_gpus_per_node / job.gpus
    samples = tuning.global_batch_size / job.global_batch_size / gpus
    return max(gpus, 1 / gpus, samples, 1 / samples)


def _differing(measured: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in now | measured if measured.get(name) != now.get(name)]


def _difference(tuning: Tuning, job: Job, hardware: Hardware) -> str | None:
    """Says why a result is of no use to the job at any size. A login node knows no libraries."""

    def contrast(measured: dict[str, Any], now: dict[str, Any]) -> str | None:
        names = _differing(measured, now)[:3]
        before, after = (" ".join(f"{name}={side.get(name, 'none')}" for name in names) for side in (measured, now))
        return f"its result for {tuning.title} was measured with {before}, and this job has {after}" if names else None

    if other_work := contrast(tuning.work, work_of(job)):
        return other_work
    if tuning.gpu != hardware.gpu.key:
        return f"it has no result for this job on {hardware.gpu.key}, but one on {tuning.gpu}"
    if not tuning.has_answer:
        return f"the tuning of {tuning.title} {'failed' if tuning.state == 'failed' else 'has not finished'}"
    return contrast(tuning.libraries, dict(hardware.libraries)) if hardware.libraries else None


def _clash(chosen: Candidate, request: Request) -> Finding | None:
    own, measured = firm_pins(request), Pins.named(chosen.keys)
    clashing = [each for each in SHARDING if each in own and own[each] != measured[each]]
    if not clashing:
        return None
    wanted, stated = measured.only(clashing), own.only(clashing)
    if all(own.why(each).origin == "record" for each in clashing):  # a resumed run must not be refused for this
        cause = f"its result has {wanted}, and the resumed run keeps {stated}. To switch, give {wanted} as keys."
        return warning("tuned-not-used", printable(f"The tuned file does not apply: {cause}"))
    return _unused(
        request, f"its result has {wanted}, and this job has {stated}. Give {wanted} to use it, or drop tuned."
    )


def _unused(request: Request, cause: str) -> Finding:
    report = error if request.strict else warning
    return report("tuned-not-used", printable(f"The tuned file does not apply: {cause}"))


def _with_result(request: Request, tuning: Tuning) -> Request:
    chosen = tuning.candidate(tuning.chosen)
    merit = (
        "no trial was clearly faster" if tuning.chosen == DEFAULT else f"{tuning.gain or 0:.1%} faster than the default"
    )
    reason = f"Measured on {tuning.date} at {tuning.step_s:.4g} s a step; {merit}."
    return with_candidate(request, tuning.stated | chosen.keys, chosen.env, printable(reason))


def _as_measured(plan: Plan, tuning: Tuning, request: Request, resolve: Resolver) -> Plan:
    chosen = tuning.candidate(tuning.chosen)
    tried, in_force = _as_tried(chosen, tuning, plan.job, request, resolve), plan.pins().by_name | plan.env
    measured = {name: value for name, value in tried.settings.items() if name in request.pins.by_name}
    replaced = [
        f"{name}={brief(in_force.get(name))}"
        for name, value in (measured | tuning.stated | chosen.keys | chosen.env).items()
        if in_force.get(name) != value
    ]
    message = f"The tuned file's result of {tuning.date} applies. {tuning.verdict}"
    if replaced:
        message += f" This job has {' '.join(replaced)} in place of what was measured, so its speed may differ."
    return _corrected(plan.with_findings(note("tuned", printable(message))), request, _ratio(tuning.step_s, tried))


def _corrected_by_layouts(plan: Plan, tuning: Tuning, request: Request, resolve: Resolver) -> Plan:
    """Corrects the estimate by as much as it was off for the measured layout that is most like the plan's."""
    layouts = [each for each in tuning.candidates if each.is_plain_layout and each.step_s]
    if not layouts or _scale(tuning, plan.job) > _NEIGHBOURLY:
        return plan
    planned = [setting.of(plan.layout) for setting in SHARDING]
    nearest = max(layouts, key=lambda each: sum(a == b for a, b in zip(each.sharding, planned, strict=True)))
    ratio = _ratio(nearest.step_s, _as_tried(nearest, tuning, plan.job, request, resolve))
    if not (plan.predicted.step and ratio):
        return plan
    message = f"In the trials of {tuning.title}, a step took {ratio:.2f} times its estimate. This one is scaled alike."
    return _corrected(plan, request, ratio).with_findings(note("estimate-corrected", printable(message)))


def _as_tried(candidate: Candidate, tuning: Tuning, job: Job, request: Request, resolve: Resolver) -> Plan:
    nodes, gpus_per_node, batch = tuning.size
    as_tried = replace(job, num_nodes=nodes, gpus_per_node=gpus_per_node, global_batch_size=batch, synthetic_data=True)
    return resolve(as_tried, Request(Pins.named(tuning.stated | candidate.keys), request.mode))


def _ratio(measured_s: float | None, tried: Plan) -> float | None:
    """Divides a measured step by today's estimate of it. The estimate in the file may be an older release's."""
    ratio = measured_s / tried.predicted.step.step_s if tried.predicted.step and measured_s else math.nan
    return ratio if 1e-3 < ratio < 1e3 else None


def _corrected(plan: Plan, request: Request, ratio: float | None) -> Plan:
    if not (ratio and plan.predicted.step):
        return plan
    step, options = plan.predicted.step.times(ratio), request.pins.laid_over(RunOptions())
    run = estimate_run(plan.job.configured_with(plan.recipe_settings), plan.layout, plan.schedule, options, step)
    return replace(plan, predicted=replace(plan.predicted, step=step, correction=ratio), run=run)
