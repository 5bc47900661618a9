"""Which changes a run can take and what they gain, by the planner and with the checkpoint that it would resume from."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nemo_overlap.node.checkpoint_format import is_reshardable
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.run_record import read_resume_state
from nemo_overlap.plan.estimate.margin import LEAST_GAIN
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import KEYS, STATE, user_pins
from nemo_overlap.plan.records.estimate import StepTime
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.resume import ResumeState, resolve_resumed
from nemo_overlap.plan.search.free_settings import following
from nemo_overlap.plan.search.layout_keys import keys_to_get, layout_keys
from nemo_overlap.plan.search.ranking import usable_layouts
from nemo_overlap.recipes import RECIPES
from nemo_overlap.recipes._hf_config import parse_hf_config
from nemo_overlap.recipes.huggingface import recipe_from_config
from nemo_overlap.report.runs import Conditions, Run


class Option(NamedTuple):
    keys: Pins  # to be added to those that the run was given
    gain: float  # in tokens a second, as a share
    shortened: set[str]  # the parts of the estimated step


class Changes:
    def __init__(self, run: Run | None) -> None:
        self._run = run
        self.plan = run.plan if run else None

    @cached_property
    def can_be_planned(self) -> bool:
        """Is true where the record is enough to make the run's plan again: for one of our recipes, on a known GPU."""
        return self._step_as_it_ran is not None

    @cached_property
    def keeps_its_layout(self) -> bool:
        return self._checkpoint is not None and not is_reshardable(self._checkpoint)

    def binds(self, setting: Setting[Any]) -> bool:
        return self.keeps_its_layout and setting in STATE

    def best_of(self, changes: Iterable[Pins], least_gain: float = LEAST_GAIN) -> Option | None:
        """Returns the change with the largest gain, if the run can take one that gains enough."""
        if not (before := self._step_as_it_ran):
            return None
        planned = ((change, self._plan_with(change)) for change in changes)
        timed = [(plan.predicted.step, change, plan) for change, plan in planned if plan and plan.predicted.step]
        if not timed:
            return None
        step, change, plan = min(timed, key=lambda each: each[0].step_s)
        gain = before.step_s / step.step_s - 1
        shortened = {part for part, seconds in before.parts.items() if step.parts.get(part, 0) < seconds}
        return Option(self._keys_for(plan, change), gain, shortened) if gain >= least_gain else None

    @cached_property
    def best_layout(self) -> Option | None:
        if not self.can_be_planned or self.keeps_its_layout:
            return None
        job, request = self._described(self._recorded.without(settings_of(Layout)))
        fastest = next(iter(usable_layouts(job, self._hardware, request)), None)
        return self.best_of([layout_keys(fastest)] if fastest else [])

    @cached_property
    def _step_as_it_ran(self) -> StepTime | None:
        plan = self._plan_with(Pins()) if self._recipe and self.plan and self.plan.gpu in GPUS else None
        return plan.predicted.step if plan else None

    @cached_property
    def _checkpoint(self) -> Path | None:
        checkpoints = whole_checkpoints(self._run.folder) if self._run else []
        return checkpoints[-1].path if checkpoints else None

    @cached_property
    def _resumed(self) -> ResumeState | None:
        return read_resume_state(self._run.folder, self._checkpoint) if self._run and self._checkpoint else None

    @cached_property
    def _recipe(self) -> Recipe | None:
        if not (self._run and (record := self._run.record)):
            return None
        if not record.hf_config:
            return RECIPES.get(record.plan.recipe)
        try:
            return recipe_from_config(parse_hf_config(record.hf_config, self._run.folder))
        except JobError:
            return None

    @property
    def _hardware(self) -> Hardware:
        assert self.plan
        return Hardware(GPUS[self.plan.gpu])

    @cached_property
    def _recorded(self) -> Pins:
        """Has the run's layout and size, and those of its overlap settings that no rule chose."""
        assert self._run and self._run.record
        had = self._run.record.plan
        chosen = had.settings | had.context
        given = {name: value for name, value in chosen.items() if had.origins.get(name) in ("user", "measured")}
        keys = {name: value for name, value in (had.layout | given).items() if name in KEYS}
        keys |= {"gpu": had.gpu, "num_nodes": had.num_nodes, "num_gpus_per_node": had.num_gpus_per_node}
        return user_pins(
            keys | {"dir": self._run.folder, "token_dropping": self._run.record.mathematics.token_dropping}
        )

    def _described(self, keys: Pins) -> tuple[Job, Request]:
        assert self._run and self._run.record and self._recipe
        record, (job, request) = self._run.record, describe(self._recipe, keys)
        has_data = record.mathematics.data_path is not None
        conditions = record.conditions or Conditions(
            saves=has_data or bool(self._checkpoint), synthetic_data=not has_data
        )
        return replace(job, framework=record.plan.framework, **msgspec.structs.asdict(conditions)), request

    def _plan_with(self, change: Pins) -> Plan | None:
        try:
            job, request = self._described(self._recorded.without(following(self._recorded, change)) | change)
            plan = resolve_resumed(job, self._hardware, request, self._resumed)
        except JobError:
            return None
        asked, taken = request.pins.only(KEYS[name] for name in change.by_name), plan.pins()
        is_tight = bool(change) and any(finding.code in ("memory-tight", "spare-memory") for finding in plan.findings)
        return plan if plan.ok and not is_tight and asked.by_name.items() <= taken.by_name.items() else None

    def _keys_for(self, plan: Plan, change: Pins) -> Pins:
        """One key of the layout may have the planner choose the others anew, so those are named where they differ."""
        assert self.plan
        changed = [each for each in settings_of(Layout) if each in change]
        if not changed:
            return change
        chosen_for_it = [each for each in settings_of(Layout) if self.plan.origins.get(each.name) != "user"]
        job, request = self._described(self._recorded.without(chosen_for_it))
        moved = [each for each in changed if each.of(plan.layout) != self._recorded.get(each)]
        return keys_to_get(plan.layout, job, self._hardware, request, starting_from=moved)
