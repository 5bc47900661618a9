"""Decides a run's length and its learning rates, and checks them."""

import math
from typing import Any

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, T, settings_of
from nemo_overlap.plan.rules.decisions import Decisions

_REHEARSAL_STEPS, _BENCHMARK_STEPS = 20, 50
# NeMo sizes the data index by the step count, and builds it while the GPUs wait; its own default is over a million.
_TRAINING_STEPS = 10_000
_LONGEST_WARMUP = 2000
_VALIDATION_INTERVAL = 2000
_REHEARSAL_RATE = 1e-2


def decide_schedule(job: Job, decisions: Decisions) -> Schedule:
    pins = decisions.request.pins
    if not job.recipe:
        return pins.laid_over(Schedule())

    def settle(setting: Setting[Any], default: T, reason: str) -> T:
        if decisions.asked(setting) is None:
            decisions.decide(setting, default, reason)
        else:
            decisions.grant(setting)
        value: T = decisions[setting]
        return value

    steps = settle(Schedule.max_steps, *_length(job, settle(Schedule.tokens, None, "")))
    lr = settle(Schedule.lr, _REHEARSAL_RATE if job.rehearsal else job.recipe_lr or 0.0, "The recipe's.")
    settle(Schedule.min_lr, lr / 10, "A tenth of lr.")
    settle(Schedule.warmup_steps, 0 if job.rehearsal else min(_LONGEST_WARMUP, steps // 10), "A tenth of the run.")
    settle(Schedule.lr_schedule, Schedule.lr_schedule.default, "As in NeMo's recipes.")
    settle(Schedule.weight_decay, Schedule.weight_decay.default, "As in NeMo's recipes.")
    validates = not (job.synthetic_data or job.rehearsal)
    settle(Schedule.validate_every, min(_VALIDATION_INTERVAL, steps) if validates else 0, "As in NeMo's recipes.")
    return Schedule(**{setting.attribute: decisions[setting] for setting in settings_of(Schedule)})


def _length(job: Job, tokens: int | None) -> tuple[int, str]:
    if tokens:
        return math.ceil(tokens / (job.global_batch_size * job.seq_length)), "From tokens."
    return _REHEARSAL_STEPS if job.rehearsal else _BENCHMARK_STEPS if job.synthetic_data else _TRAINING_STEPS, ""
