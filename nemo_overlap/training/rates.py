"""Keeps the plan's learning rates in force after a checkpoint is loaded, which brings back its own."""

import copy
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from nemo.core.optim.lr_scheduler import CosineAnnealing, PolynomialHoldDecayAnnealing

from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.resume import ResumeState
from nemo_overlap.training.schedule_fields import RATES

# What Adam reads from a parameter group. The scheduler gives it `lr`, from `initial_lr`.
_GROUP_KEYS: dict[str, Setting[Any] | None] = {
    "initial_lr": Schedule.lr,
    "weight_decay": Schedule.weight_decay,
    "betas": None,
    "eps": None,
}
_OUR_SCHEDULERS = (CosineAnnealing, PolynomialHoldDecayAnnealing)


class Rates(NamedTuple):
    """What the live optimizer and its scheduler have. The names are those of the keys and of Megatron's config."""

    lr: float | None = None
    min_lr: float | None = None
    warmup_steps: int | None = None
    max_steps: int | None = None
    lr_schedule: str | None = None
    weight_decay: float | None = None
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    adam_eps: float | None = None

    def __str__(self) -> str:
        shown = {name: value for name, value in self._asdict().items() if value is not None}
        return " ".join(f"{name}={value:{'g' if isinstance(value, float) else ''}}" for name, value in shown.items())


def live_rates(trainer: Any, state: dict[str, Any] | None = None) -> Rates:
    """`state` stands for the scheduler's own."""
    groups, scheduler = _groups(trainer), _scheduler(trainer)
    if not groups:
        return Rates()
    # NeMo has scaled each group's rate and decay. Those of the ordinary weights are as configured.
    group = max(groups, key=lambda each: (each.get("pre_lr_mult", 1) == 1, each.get("weight_decay", 0)))
    lr, state = group.get("initial_lr", group["lr"]), state or (scheduler.state_dict() if scheduler else {})
    shape = None
    if isinstance(scheduler, _OUR_SCHEDULERS):
        shape = "constant" if state.get("min_lr") == lr else "wsd" if "hold_steps" in state else "cosine"
    beta1, beta2 = group.get("betas", (None, None))
    return Rates(
        lr=lr,
        min_lr=state.get("min_lr"),
        warmup_steps=state.get("warmup_steps"),
        max_steps=state.get("max_steps"),
        lr_schedule=shape,
        weight_decay=group.get("weight_decay"),
        adam_beta1=beta1,
        adam_beta2=beta2,
        adam_eps=group.get("eps"),
    )


class PlannedRates:
    """The rates of an optimizer that has just been built."""

    def __init__(self, trainer: Any) -> None:
        self._rates = live_rates(trainer)
        self._groups = [{key: group[key] for key in _GROUP_KEYS if key in group} for group in _groups(trainer)]
        scheduler = _scheduler(trainer)
        self._state = copy.deepcopy(scheduler.state_dict()) if scheduler else {}
        self._loaded_state: dict[str, Any] | None = None

    def note_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keeps its scheduler's state, which Lightning would mix with that of a scheduler of another class."""
        self._loaded_state = next(iter(checkpoint.get("lr_schedulers", ())), None)

    def loaded(self, trainer: Any) -> Rates:
        """Returns the checkpoint's rates. Call it before `restore`."""
        return live_rates(trainer, self._loaded_state)

    def restore(self, trainer: Any, unknown: Collection[Setting[Any]]) -> list[Finding]:
        """Puts them back, at the checkpoint's step. The checkpoint's value holds for the `unknown` settings."""
        scheduler, loaded = _scheduler(trainer), self.loaded(trainer)
        if "max_steps" not in self._state:  # only NeMo's schedulers compute the rate from the step alone
            return self.compare(trainer)
        rate_before = _next_rate(trainer)
        for group, planned in zip(_groups(trainer), self._groups, strict=True):
            group.update({key: value for key, value in planned.items() if _GROUP_KEYS[key] not in unknown})

        state = self._state | {"base_lrs": [group["initial_lr"] for group in _groups(trainer)]}
        if Schedule.warmup_steps in unknown and loaded.warmup_steps is not None:
            state["warmup_steps"] = loaded.warmup_steps
        same_curve = Schedule.lr in unknown or (loaded.lr, loaded.lr_schedule) == (
            self._rates.lr,
            self._rates.lr_schedule,
        )
        if Schedule.min_lr in unknown and loaded.min_lr is not None and same_curve:
            state["min_lr"] = loaded.min_lr
        _move_to_the_loaded_step(scheduler, state)

        now = live_rates(trainer)
        if _same(loaded, now):
            return []
        message = (
            f"After step {trainer.global_step} the schedule changes.\n"
            f"  before: {loaded}; the next rate was {rate_before:.4g}\n"
            f"  now:    {now}; the next rate is {_next_rate(trainer):.4g}"
        )
        return [warning("schedule-changed", message)]

    def compare(self, trainer: Any) -> list[Finding]:
        """Reports what the checkpoint has overridden, and leaves it so."""
        if _same(loaded := self.loaded(trainer), self._rates):
            return []
        message = (
            "NeMo resumes with the checkpoint's schedule, and not the recipe's. To change it, start another run from "
            f"these weights.\n  asked:    {self._rates}\n  in force: {loaded}"
        )
        return [warning("schedule-not-applied", message)]


def unknown_rates(plan: Plan, resumed: ResumeState | None) -> list[Setting[Any]]:
    """Lists those of a plan's rates that are mere defaults, since neither the user nor the run's record gives them."""
    if not plan.job.plans_schedule:
        return []
    pins, recorded = plan.pins(), resumed.pins if resumed else Pins()
    return [each for each in RATES if each in pins and each not in recorded and not pins.set_by_user(each)]


def _move_to_the_loaded_step(scheduler: Any, state: dict[str, Any]) -> None:
    step = scheduler.last_epoch
    for leftover in scheduler.state_dict().keys() - state.keys():  # of another class of scheduler
        delattr(scheduler, leftover)
    scheduler.load_state_dict(state | {"last_epoch": step - 1, "_step_count": step + 1})
    scheduler.step()


def _same(one: Rates, other: Rates) -> bool:
    return all(
        math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
        for a, b in zip(one, other, strict=True)
    )


def _next_rate(trainer: Any) -> float:
    return float(max(group["lr"] for group in _groups(trainer)))


def _groups(trainer: Any) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _scheduler(trainer: Any) -> Any:
    return next((config.scheduler for config in trainer.lr_scheduler_configs), None)
