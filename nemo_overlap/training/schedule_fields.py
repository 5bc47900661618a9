"""Both directions of the mapping between a schedule and NeMo's configs."""

from typing import Any

import fiddle as fdl
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler

from nemo_overlap.mcore.access import class_of, get, has
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import parse_keys
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, SET_BY_USER, Pins, Why
from nemo_overlap.plan.records.schedule import VALIDATION_INTERVAL, Schedule, Shape
from nemo_overlap.plan.records.setting import Setting, Target, settings_of
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.schedulers import WarmupStableDecay

# They are read only when the optimizer is built, so the callback is still in time to write them.
RATES: tuple[Setting[Any], ...] = (Schedule.lr, Schedule.min_lr, Schedule.warmup_steps, Schedule.weight_decay)
_INTERVAL, _VALIDATION_BATCHES = Schedule.validate_every.targets
_BATCHES_IN_A_VALIDATION = 32
_LEFT_BY_THE_OVERRIDE = Why("The factory's. The key lr would move it, and an override of the rate does not.", "default")


def read_schedule(configs: NemoConfigs) -> Pins:
    """Reads the schedule, with None for what the configs do not state in our terms. Nothing of ours may change that."""
    values = {each.name: in_our_terms(each, configs.read(*each.targets)) for each in (Schedule.max_steps, *RATES)}
    interval = configs.read(_INTERVAL)
    validate_every = 0 if configs.read(_VALIDATION_BATCHES) == 0 else interval if isinstance(interval, int) else None
    pins = Pins.named(values, AS_IN_THE_RECIPE).pin(Schedule.validate_every, validate_every, AS_IN_THE_RECIPE)
    return pins if _is_ours(configs.scheduler) else pins.pin(Schedule.lr_schedule, None, AS_IN_THE_RECIPE)


def in_our_terms(setting: Setting[Any], value: Any) -> Any:
    """Returns None for a number that NeMo takes and no key does, such as a rate of 0 or Lightning's -1 steps."""
    try:
        return parse_keys({setting.name: value}).get(setting.name)
    except JobError:
        if isinstance(value, int | float) and (value >= 0 or value == -1):
            return None
        raise


def changed_since(planned: Schedule, configs: NemoConfigs) -> Pins:
    """Reads what is not as `planned` on configs to which that was written, and what no plan may choose."""
    seen = read_schedule(configs)
    changed = [each for each in settings_of(Schedule) if seen[each] is None or seen[each] != each.of(planned)]
    changed = [each for each in changed if each in seen]
    return as_overrides(seen.only(changed), seen, planned.lr_schedule)


def as_overrides(overridden: Pins, seen: Pins, shape: Shape | None) -> Pins:
    """Makes them the user's. As in any NeMo recipe, an override of the peak rate leaves the minimum where it was."""
    leaves_minimum = overridden[Schedule.lr] and shape != "constant"
    minimum = seen.only([Schedule.min_lr]).because(_LEFT_BY_THE_OVERRIDE) if leaves_minimum else Pins()
    return minimum | overridden.because(SET_BY_USER)


def write_schedule(schedule: Schedule, configs: NemoConfigs) -> None:
    """Writes to a recipe's graph. A user's override is in the schedule too, and so stays as it is."""
    kind = WarmupStableDecay if schedule.lr_schedule == "wsd" else CosineAnnealingScheduler  # level, if min_lr is lr
    if _is_ours(configs.scheduler) and class_of(configs.scheduler) is not kind:
        fdl.update_callable(configs.scheduler, kind, drop_invalid_args=True)
        if kind is CosineAnnealingScheduler:
            configs.scheduler.constant_steps = 0
    _write_rates(schedule, configs)
    _write(configs, Schedule.max_steps.targets[0], schedule.max_steps)
    if schedule.validate_every is not None:
        unused = min(VALIDATION_INTERVAL, schedule.max_steps or VALIDATION_INTERVAL)  # Lightning checks it even so
        _write(configs, _INTERVAL, schedule.validate_every or unused)
        batches = configs.read(_VALIDATION_BATCHES) or _BATCHES_IN_A_VALIDATION
        _write(configs, _VALIDATION_BATCHES, batches if schedule.validate_every else 0)


def write_live_schedule(schedule: Schedule, configs: NemoConfigs) -> None:
    """Writes what may follow from an override that came after the recipe had its plan."""
    _write_rates(schedule, configs)
    if schedule.max_steps and isinstance(interval := configs.read(_INTERVAL), int):
        _write(configs, _INTERVAL, min(interval, schedule.max_steps))


def _write_rates(schedule: Schedule, configs: NemoConfigs) -> None:
    for setting in RATES:
        _write(configs, setting.targets[0], setting.of(schedule))


def keep_out_of_checkpoints(model: Any) -> None:
    """Removes our scheduler from NeMo's record of the model, so that a checkpoint loads without this package."""
    optim = get(get(model, "__io__"), "optim")
    if class_of(get(optim, "lr_scheduler")) is WarmupStableDecay:
        optim.lr_scheduler = None


def _write(configs: NemoConfigs, target: Target, value: Any) -> None:
    piece = configs.piece(target)
    if value is not None and has(piece, target.field) and configs.read(target) != value:
        setattr(piece, target.field, value)


def _is_ours(scheduler: Any) -> bool:
    return class_of(scheduler) in (CosineAnnealingScheduler, WarmupStableDecay)
