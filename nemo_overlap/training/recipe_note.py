"""What a factory or `with_overlap` notes in the callback's argument `recipe`, where it survives serialisation."""

from dataclasses import dataclass, field
from typing import Any

from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.recipes import RECIPES
from nemo_overlap.recipes.huggingface import recipe_from_config


@dataclass(frozen=True)
class RecipeNote:
    """Users store this with their jobs, so entries may be added but never changed."""

    name: str = ""  # of the factory; empty after `with_overlap`
    keys: Pins = field(default_factory=Pins)  # all but those that are arguments of the callback
    # Fiddle's history does not survive serialisation, so submission notes which fields the user has overridden.
    user_fields: list[str] | None = None
    task: str = ""  # the digest of the submitted task
    hf_config: dict[str, Any] | None = None  # the model of `hf_model_perf`, so that no node reads its file
    # After `with_overlap(layout="auto")`: the settings that the node chooses, with the values that the graph has now.
    searched: dict[str, Any] | None = None
    own_layout: dict[str, Any] | None = None  # and the values that the recipe had
    took_run_keys: bool = False  # `with_overlap` has written keys beyond those of the layout

    knows_levers: bool = False  # `user_fields` was noted by a release whose plans write the levers for speed

    @property
    def recipe(self) -> Recipe:
        return recipe_from_config(self.hf_config) if self.hf_config else RECIPES[self.name]

    @property
    def has_layout_from_node(self) -> bool:
        return bool(self.name) or self.searched is not None

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "name": self.name or None,
            "keys": dict(self.keys.by_name) if self.name or self.keys else None,
            "yours": self.user_fields,
            "task": self.task or None,
            "hf_config": self.hf_config,
            "searched": self.searched,
            "own_layout": self.own_layout,
            "took_run_keys": self.took_run_keys or None,
            "knows_levers": self.knows_levers or None,
        }
        return {name: value for name, value in stored.items() if value is not None}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RecipeNote":
        name, keys, task = stored.get("name", ""), Pins.named(stored.get("keys", {})), stored.get("task", "")
        later: dict[str, Any] = {entry: stored.get(entry) for entry in ("hf_config", "searched", "own_layout")}
        later |= {entry: stored.get(entry, False) for entry in ("took_run_keys", "knows_levers")}
        return cls(name, keys, stored.get("yours"), task, **later)
