"""What a factory or `with_overlap` notes in the callback's argument `recipe`, where it survives serialisation."""

from dataclasses import dataclass, field
from typing import Any

from nemo_overlap.plan.records.pins import Pins


@dataclass(frozen=True)
class RecipeNote:
    """Users store this with their jobs, so entries may be added but never changed."""

    name: str = ""  # of the factory; empty after `with_overlap`
    keys: Pins = field(default_factory=Pins)  # the factory's, but for those that are arguments of the callback
    # Fiddle's history does not survive serialisation, so submission notes which fields the user has overridden.
    user_fields: list[str] | None = None
    task: str = ""  # the digest of the submitted task

    def to_dict(self) -> dict[str, Any]:
        if not self.name:
            return {}
        stored: dict[str, Any] = {"name": self.name, "keys": dict(self.keys.by_name)}
        if self.user_fields is not None:
            stored["yours"] = self.user_fields
        if self.task:
            stored["task"] = self.task
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RecipeNote":
        keys = Pins.named(stored.get("keys", {}))
        return cls(stored.get("name", ""), keys, stored.get("yours"), stored.get("task", ""))
