"""What a resumed run of one of our recipes needs beyond Bridge's own loading."""

from collections.abc import Iterator
from typing import Any

from megatron.bridge.data import loaders
from megatron.bridge.training.callbacks import Callback
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.resume import ResumeState


def prepare_to_resume(plan: Plan, resumed: ResumeState) -> list[Any]:
    """Lets the run go on with other rates or another batch. Returns the callbacks that this takes."""
    if plan.job.extra_samples > 0:
        _add_samples(plan.job.extra_samples)
    if not _changes(plan, resumed, Schedule.lr, Schedule.min_lr, Job.global_batch_size):
        return []
    _load_with_rates(plan.schedule)
    return [_FollowNewSchedule()]


def data_order_findings(plan: Plan, resumed: ResumeState) -> Iterator[Finding]:
    if not plan.job.synthetic_data and _changes(plan, resumed, Schedule.max_steps, Job.global_batch_size):
        yield warning(
            "data-reordered",
            "The run now takes another number of samples, so Megatron shuffles anew each dataset that is read more "
            "than once. Some of its samples may then come again in place of others.",
        )


def _changes(plan: Plan, resumed: ResumeState, *settings: Setting[Any]) -> bool:
    now = plan.pins()
    return any(now[each] != resumed.pins[each] for each in settings)


def _add_samples(extra: int) -> None:
    """Bridge sizes the data for today's batch, which is too little for a run that began with a larger one."""
    at_todays_batch = loaders.get_train_valid_test_num_samples

    def with_extra(config: Any) -> tuple[int, ...]:
        train, *others = at_todays_batch(config)
        return train + extra, *others

    loaders.get_train_valid_test_num_samples = with_extra


def _load_with_rates(schedule: Schedule) -> None:
    """Megatron finds a parameter group's saved state by its rates, and so would find none for a new one."""
    load = DistributedOptimizer.load_state_dict

    def load_state_dict(optimizer: Any, state: dict[str, Any]) -> Any:
        for group in state.get("optimizer", {}).get("param_groups", ()):  # FSDP's state has another form
            group.update(max_lr=schedule.lr, min_lr=schedule.min_lr)
        return load(optimizer, state)

    DistributedOptimizer.load_state_dict = load_state_dict


class _FollowNewSchedule(Callback):
    """The checkpoint may bring back the old rates, and its place in the schedule counts the old batch."""

    def on_train_start(self, context: Any) -> None:
        config = context.state.cfg
        for group in context.optimizer.param_groups:
            group.update(max_lr=config.optimizer.lr, min_lr=config.optimizer.min_lr)
        context.scheduler.num_steps = context.state.train_state.step * config.train.global_batch_size
        context.scheduler.step(0)
