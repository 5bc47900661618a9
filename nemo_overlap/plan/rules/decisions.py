"""Where the rules write down each choice with its reason, and what they found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Origin, Pins, Why
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting, T, settings_of


class Obstacle(NamedTuple):
    """Why a setting cannot be on."""

    code: str
    why: str
    harmful: bool = False  # on regardless, it would crash, hang or train wrongly


@dataclass
class Decisions:
    request: Request
    values: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    whys: dict[str, Why] = field(default_factory=dict)  # of settings, variables and derived sizes
    findings: list[Finding] = field(default_factory=list)

    def asked(self, setting: Setting[T]) -> T | None:
        return self.request.pins.get(setting)

    def __getitem__(self, setting: Setting[T]) -> T:
        """Returns what has been decided, or else the setting's default."""
        value: T = self.values.get(setting.name, setting.default)
        return value

    def explain(self, setting: Setting[Any], reason: str, origin: Origin | None = None) -> None:
        self.whys[setting.name] = Why(reason, origin)

    def decide(self, setting: Setting[T], value: T, reason: str, origin: Origin | None = None) -> None:
        self.values[setting.name] = value
        self.explain(setting, reason, origin)

    def grant(self, setting: Setting[Any]) -> None:
        """Decides a setting as it is pinned, for the reason that the pin carries."""
        pins = self.request.pins
        self.decide(setting, pins[setting], *pins.why(setting))

    def fall_back(self, code: str, message: str) -> None:
        """Reports that the job runs correctly, but not as it was asked to."""
        report = error if self.request.strict else warning
        self.findings.append(report(code, message))

    def report_unused(self, detail: Setting[Any], switch: Setting[bool]) -> None:
        """Reports a detail that the user gave for a feature which is off, unless they set that switch too."""
        pins = self.request.pins
        if pins.set_by_user(detail) and pins[detail] and not pins.set_by_user(switch):
            message = f"{detail.name} does nothing, because {switch.name} is off. {self.whys[switch.name].reason}"
            self.fall_back("setting-unused", f"{message} Drop {detail.name}, or ask for {switch.name}=True.")

    def refuse(self, setting: Setting[Any], obstacle: Obstacle) -> None:
        """Reports a harmful setting in a job that has nothing of ours to turn it off."""
        way_out = "Turn it off, or let nemo_overlap.with_overlap(recipe) do so."
        self.findings.append(error(obstacle.code, f"{setting.name}=True cannot work. {obstacle.why} {way_out}"))

    def switch(self, setting: Setting[bool], obstacle: Obstacle | None, default: bool, reason: str) -> bool:
        """Decides an on/off setting: off if an obstacle stands in its way, else as asked, else `default`."""
        asked = self.asked(setting)
        if obstacle is not None and asked is not False:
            self.decide(setting, False, obstacle.why)
            if asked and obstacle.harmful and not self.request.corrects:
                self.refuse(setting, obstacle)
            elif asked:
                self.fall_back(obstacle.code, f"{setting.name}=True is turned off. {obstacle.why}")
        elif asked is None:
            self.decide(setting, default, reason)
        else:
            self.grant(setting)
        return self[setting]

    def as_pins(self) -> Pins:
        return Pins(dict(self.values), {name: self.whys[name] for name in self.values})

    def overlap_settings(self) -> OverlapSettings:
        return OverlapSettings(**{setting.attribute: self[setting] for setting in settings_of(OverlapSettings)})
