"""Decides a run's length and its learning rates, and checks them."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.schedule import MAX_STEPS, VALIDATION_INTERVAL, Schedule, Shape
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.rules.decisions import Decisions

_REHEARSAL_STEPS, _BENCHMARK_STEPS = 20, 50
# NeMo sizes the data index by the step count, and builds it while the GPUs wait; its own default is over a million.
_TRAINING_STEPS = 10_000
_LONGEST_WARMUP = 2000
# Shares of the recipe's rate. NeMo has one for every size, and Llama 3 405B was trained from scratch at 0.27 of it
# (The Llama 3 Herd of Models, table 3).
_FROM_SCRATCH, _IMPLAUSIBLE = 0.25, 10
_AS_IN_NEMO = "As in NeMo's recipes."


def decide_schedule(job: Job, decisions: Decisions) -> Schedule:
    """Chooses what is not pinned, for one of our recipes. Another recipe's schedule is pinned whole."""
    pins = decisions.request.pins
    if job.plans_schedule:
        _decide_length(job, decisions)
        _decide_rates(job, decisions)
        _decide_validation(job, decisions)
        schedule = decisions.as_pins().laid_over(Schedule())
    else:
        schedule = pins.laid_over(Schedule())
    decisions.findings += _findings(job, schedule, pins)
    return schedule


def schedule_pins(job: Job, request: Request) -> Pins:
    """Decides only the schedule of one of our recipes, which is the same on every GPU."""
    decisions = Decisions(request)
    decide_schedule(job, decisions)
    return decisions.as_pins()


def usual_min_lr(lr: float, shape: Shape | None) -> float:
    return lr if shape == "constant" else 0.1 * lr


def _settle(decisions: Decisions, setting: Setting[Any], default: Any, reason: str) -> None:
    if setting in decisions.request.pins:
        decisions.grant(setting)
    else:
        decisions.decide(setting, default, reason)


def _decide_length(job: Job, decisions: Decisions) -> None:
    pins = decisions.request.pins
    if tokens := pins[Schedule.tokens]:
        a_step = job.global_batch_size * job.seq_length
        steps = max(1, -(-(tokens - job.extra_tokens) // a_step))
        _settle(decisions, Schedule.max_steps, steps, f"The token budget, at {a_step:,} tokens a step.")
        if decisions[Schedule.max_steps] == steps:
            decisions.grant(Schedule.tokens)
        elif pins.set_by_user(Schedule.tokens):
            message = f"tokens={tokens:,} takes {steps:,} steps, but max_steps is {pins[Schedule.max_steps]}. Keep one."
            decisions.findings.append(error("bad-schedule", message))
    elif job.rehearsal:
        _settle(decisions, Schedule.max_steps, _REHEARSAL_STEPS, "Enough for a rehearsal's loss to fall.")
    elif job.synthetic_data:
        _settle(decisions, Schedule.max_steps, _BENCHMARK_STEPS, "Enough to time a benchmark.")
    else:
        _settle(decisions, Schedule.max_steps, _TRAINING_STEPS, "No length is given; set tokens or max_steps.")


def _decide_rates(job: Job, decisions: Decisions) -> None:
    _settle(decisions, Schedule.lr, job.recipe_lr, "It is the recipe's rate for training from scratch.")
    _settle(decisions, Schedule.lr_schedule, Schedule.lr_schedule.default, _AS_IN_NEMO)
    _settle(decisions, Schedule.weight_decay, Schedule.weight_decay.default, _AS_IN_NEMO)
    shape, steps = decisions[Schedule.lr_schedule], decisions[Schedule.max_steps] or _TRAINING_STEPS
    floor = usual_min_lr(decisions[Schedule.lr] or 0.0, shape)
    _settle(decisions, Schedule.min_lr, floor, "The rate is constant." if shape == "constant" else "A tenth of lr.")
    if job.rehearsal:
        _settle(decisions, Schedule.warmup_steps, 0, "A rehearsal needs none.")
    else:
        reason = f"A tenth of the run, and at most {_LONGEST_WARMUP:,} steps."
        _settle(decisions, Schedule.warmup_steps, min(_LONGEST_WARMUP, steps // 10), reason)


def _decide_validation(job: Job, decisions: Decisions) -> None:
    steps, asked = decisions[Schedule.max_steps] or MAX_STEPS, decisions.asked(Schedule.validate_every)
    if asked and asked > steps:  # Lightning refuses an interval that is longer than the data
        decisions.decide(Schedule.validate_every, steps, "The run is shorter than the interval that you set.")
        message = f"validate_every={asked:,} is beyond the run's {steps:,} steps, so it validates once, at its end."
        decisions.fall_back("validation-beyond-the-run", message)
    elif job.synthetic_data or job.rehearsal:
        _settle(decisions, Schedule.validate_every, 0, "Neither a benchmark nor a rehearsal validates.")
    else:
        _settle(decisions, Schedule.validate_every, min(VALIDATION_INTERVAL, steps), _AS_IN_NEMO)


def _findings(job: Job, schedule: Schedule, pins: Pins) -> Iterator[Finding]:
    lr, min_lr, steps, warmup = schedule.lr, schedule.min_lr, schedule.max_steps, schedule.warmup_steps
    if lr is not None and min_lr is not None:
        if min_lr > lr:
            field = "min_lr" if job.plans_schedule else "optim.lr_scheduler.min_lr"
            message = f"lr={lr:g} is below min_lr={min_lr:g}, so the scheduler would fail when the warm-up ends."
            yield error("bad-schedule", f"{message} Set {field} to {lr:g} or less.")
        elif schedule.lr_schedule == "constant" and min_lr != lr:
            message = f"lr_schedule=constant holds lr={lr:g}, and never reaches min_lr={min_lr:g}."
            yield error("bad-schedule", f"{message} Give the rate as the key lr, with no min_lr; or use cosine or wsd.")
    if steps and steps > MAX_STEPS:
        message = f"The run has {steps:,} steps, and the limit is {MAX_STEPS:,}. Lower tokens, or raise the batch."
        yield error("bad-schedule", message)
    if steps and warmup and warmup >= steps:
        field = "warmup_steps" if job.plans_schedule else "optim.lr_scheduler.warmup_steps"
        message = f"The warm-up takes {warmup:,} steps and the run only {steps:,}, so the rate never reaches its peak."
        # Benchmarks shorten NeMo's own recipes in just this way, and a resumed run may be cut short on purpose.
        chosen = job.plans_schedule and pins.set_by_user(Schedule.warmup_steps)
        report = error if chosen else note if job.synthetic_data else warning
        yield report("bad-schedule", f"{message} Lower {field}, or train for longer.")
    if lr and job.recipe_lr:
        yield from _high_rate(job, lr, job.recipe_lr, pins)


def _high_rate(job: Job, lr: float, recipe_lr: float, pins: Pins) -> Iterator[Finding]:
    continues = any(pins.why(each).origin == "record" for each in settings_of(Schedule) if each in pins)
    if lr > _IMPLAUSIBLE * recipe_lr:
        report = error if lr > 1 else warning
        message = f"lr={lr:g} is {lr / recipe_lr:,.0f} times the recipe's {recipe_lr:g}, so training may diverge."
        yield report("high-rate", f"{message} Check its exponent, or drop lr.")
    elif job.restores and lr > _FROM_SCRATCH * recipe_lr and not continues:
        yield warning(
            "from-scratch-rate",
            f"The run starts from trained weights with lr={lr:g}, which is as high as rates for training from "
            f"scratch, and may undo much of what they hold. Unless that is meant, set lr={recipe_lr / 10:g} or so.",
        )
