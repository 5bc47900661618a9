"""Which changes a run can take, by the planner's own rules and with the checkpoint that it would resume from."""

from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_overlap.node.checkpoint_format import is_reshardable
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.run_record import read_resume_state
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import KEYS, STATE, user_pins
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.resume import ResumeState, resolve_resumed
from nemo_overlap.recipes import RECIPES
from nemo_overlap.recipes._hf_config import parse_hf_config
from nemo_overlap.recipes.huggingface import recipe_from_config
from nemo_overlap.report.runs import Run


class Changes:
    def __init__(self, run: Run | None) -> None:
        self._run = run
        self.plan = run.plan if run else None

    @cached_property
    def can_be_checked(self) -> bool:
        """Is true where the record is enough to make the run's plan again: for one of our recipes, on a known GPU."""
        return self._plan_with({}) is not None

    @cached_property
    def keeps_its_layout(self) -> bool:
        return self._checkpoint is not None and not is_reshardable(self._checkpoint)

    def binds(self, setting: Setting[Any]) -> bool:
        return self.keeps_its_layout and setting in STATE

    def takes(self, setting: Setting[Any], value: Any) -> bool:
        plan = self._plan_with({setting.name: value})
        return plan is not None and plan.pins()[setting] == value

    @cached_property
    def _checkpoint(self) -> Path | None:
        checkpoints = whole_checkpoints(self._run.folder) if self._run else []
        return checkpoints[-1].path if checkpoints else None

    @cached_property
    def _resumed(self) -> ResumeState | None:
        return read_resume_state(self._run.folder, self._checkpoint) if self._run and self._checkpoint else None

    @cached_property
    def _recipe(self) -> Recipe | None:
        if not (self._run and self._run.hf_config):
            return RECIPES.get(self.plan.recipe) if self.plan else None
        try:
            return recipe_from_config(parse_hf_config(self._run.hf_config, self._run.folder))
        except JobError:
            return None

    def _plan_with(self, change: dict[str, Any]) -> Plan | None:
        had = self.plan
        if had is None or self._recipe is None or had.gpu not in GPUS:
            return None
        keys = {name: value for name, value in had.layout.items() if name in KEYS}
        keys |= {"gpu": had.gpu, "num_nodes": had.num_nodes, "num_gpus_per_node": had.num_gpus_per_node}
        if self._checkpoint:
            keys |= {"dir": str(self._checkpoint), "save_every": 1}  # a run that saves keeps memory to spare
        try:
            job, request = describe(self._recipe, user_pins(keys | change))
            plan = resolve_resumed(job, Hardware(GPUS[had.gpu]), request, self._resumed)
        except JobError:
            return None
        return plan if plan.ok else None
