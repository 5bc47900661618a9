"""Where the rules write down each choice with its reason, and what they found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.request import Request

YOURS = "You set it."


class Obstacle(NamedTuple):
    """Why a setting cannot be on."""

    code: str
    why: str
    harmful: bool = False  # on regardless, it would crash, hang or train wrongly


@dataclass
class Ledger:
    request: Request
    settings: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # user, published, derived, estimated or default
    findings: list[Finding] = field(default_factory=list)

    def explain(self, name: str, reason: str, origin: str | None = None) -> None:
        self.reasons[name] = reason
        if origin := "user" if reason == YOURS else origin:
            self.origins[name] = origin

    def decide(self, name: str, value: Any, reason: str, origin: str | None = None) -> None:
        self.settings[name] = value
        self.explain(name, reason, origin)

    def fall_back(self, code: str, message: str) -> None:
        """The job runs correctly, but not as it was asked to."""
        self.findings.append((error if self.request.strict else warning)(code, message))

    def switch(self, name: str, obstacle: Obstacle | None, default: bool, reason: str) -> bool:
        """Decides an on/off setting: off if an obstacle stands in its way, else as asked, else `default`."""
        asked = self.request.settings.get(name)
        if obstacle is None or asked is False:
            self.decide(name, default if asked is None else asked, reason if asked is None else YOURS)
            return bool(self.settings[name])
        self.decide(name, False, obstacle.why)
        if asked and obstacle.harmful and self.request.mode == "stock":
            way_out = "Turn it off, or let nemo_overlap.with_overlap(recipe) do so."
            self.findings.append(error(obstacle.code, f"{name}=True cannot work. {obstacle.why} {way_out}"))
        elif asked:
            self.fall_back(obstacle.code, f"{name}=True is turned off. {obstacle.why}")
        return False
