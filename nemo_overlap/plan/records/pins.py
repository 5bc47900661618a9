"""Values that are fixed before the rules run, each with its origin."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from nemo_overlap.plan.records.setting import Setting, T, settings_of

Origin = Literal["user", "record", "measured", "published", "derived", "estimated", "default"]
_Record = TypeVar("_Record", bound=Any)


class Why(NamedTuple):
    reason: str
    origin: Origin | None = None  # None: a rule gave the value


SET_BY_USER = Why("You set it.", "user")
AS_IN_THE_RECIPE = Why("The recipe has it.", "default")


@dataclass(frozen=True)
class Pins:
    """Values for some of the settings. Whether the user set one is its `Why`, and is held nowhere else."""

    by_name: dict[str, Any] = field(default_factory=dict)
    whys: dict[str, Why] = field(default_factory=dict)

    @classmethod
    def named(cls, values: Mapping[str, Any], why: Why = SET_BY_USER) -> "Pins":
        """Makes pins of values that come from outside, such as parsed keys."""
        return cls(dict(values), dict.fromkeys(values, why))

    @classmethod
    def from_record(cls, record: object, why: Why) -> "Pins":
        """Pins every setting of a record."""
        return cls.named({each.name: each.of(record) for each in settings_of(type(record))}, why)

    def __contains__(self, setting: Setting[Any]) -> bool:
        return setting.name in self.by_name

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def __getitem__(self, setting: Setting[T]) -> T:
        """Returns the pinned value, or else the setting's default."""
        value: T = self.by_name.get(setting.name, setting.default)
        return value

    def get(self, setting: Setting[T]) -> T | None:
        return self.by_name.get(setting.name)

    def why(self, setting: Setting[Any]) -> Why:
        return self.whys[setting.name]

    def set_by_user(self, setting: Setting[Any]) -> bool:
        return setting in self and self.why(setting).origin == "user"

    def __or__(self, winning: "Pins") -> "Pins":
        return Pins(self.by_name | winning.by_name, self.whys | winning.whys)

    def pin(self, setting: Setting[T], value: T, why: Why = SET_BY_USER) -> "Pins":
        """Returns a copy that has this value too."""
        return self | Pins.named({setting.name: value}, why)

    def because(self, why: Why) -> "Pins":
        return Pins.named(self.by_name, why)

    def only(self, settings: Iterable[Setting[Any]]) -> "Pins":
        return self._pick([each.name for each in settings if each in self])

    def without(self, settings: Iterable[Setting[Any]]) -> "Pins":
        dropped = {each.name for each in settings}
        return self._pick([name for name in self.by_name if name not in dropped])

    def without_none(self) -> "Pins":
        return self._pick([name for name, value in self.by_name.items() if value is not None])

    def _pick(self, names: list[str]) -> "Pins":
        return Pins({name: self.by_name[name] for name in names}, {name: self.whys[name] for name in names})

    def laid_over(self, record: _Record) -> _Record:
        """Returns a copy of a record that has the pinned values of its own settings."""
        changes = {each.attribute: self[each] for each in settings_of(type(record)) if each in self}
        changed: _Record = replace(record, **changes)
        return changed

    def __str__(self) -> str:
        """Writes them as keys that can be pasted into a shell."""
        return " ".join(f"{name}={_for_a_shell(value)}" for name, value in self.by_name.items())


def _for_a_shell(value: Any) -> Any:
    return shlex.quote(value) if isinstance(value, str) and "|" in value else value
