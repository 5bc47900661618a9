"""What a tuning will try, and what that is estimated to cost."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.tuning import Candidate
from nemo_overlap.tuning.search import FEWEST_PAIRS, FIRST_TRIALS
from nemo_overlap.tuning.space import Space
from nemo_overlap.tuning.watch import STEPS

STARTUP_S = 120  # an allowance, not a measurement: a container, NeMo's imports, NCCL and building the model
_REHEARSAL_S = 30
FEWEST_TRIALS = FIRST_TRIALS + 1 + 2 * FEWEST_PAIRS  # with which one candidate could replace the default


class PlannedTrials(NamedTuple):
    what: str
    times: int
    estimated_s: float | None  # of a step
    minutes: float  # of them all


@dataclass(frozen=True)
class Preview:
    plan: Plan  # the default
    trials: list[PlannedTrials]
    budget_minutes: float
    findings: tuple[Finding, ...]

    @property
    def minutes(self) -> float:
        return sum(each.minutes for each in self.trials)

    @property
    def fewest_minutes(self) -> float:
        return FEWEST_TRIALS * self.trials[0].minutes / self.trials[0].times

    def gpu_hours(self, minutes: float) -> float:
        return 0 if self.plan.job.rehearsal else minutes * self.plan.job.gpus / 60

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "gpu": self.plan.gpu,
            "trials": [each._asdict() | {"gpu_hours": self.gpu_hours(each.minutes)} for each in self.trials],
            "minutes": self.minutes,
            "gpu_hours": self.gpu_hours(self.minutes),
            "budget_gpu_hours": self.gpu_hours(self.budget_minutes),
            "findings": [vars(finding) for finding in self.findings],
        }


def preview_of(space: Space, budget_minutes: float, findings: tuple[Finding, ...]) -> Preview:
    """Lists the knobs of the default layout. Those of the real tuning are the winner's."""

    def planned(candidate: Candidate, count: int, what: str = "") -> PlannedTrials:
        seconds = _REHEARSAL_S if space.untuned.job.rehearsal else STARTUP_S + STEPS * (candidate.estimated_s or 0)
        return PlannedTrials(what or candidate.name, count, candidate.estimated_s, count * seconds / 60)

    others = [*space.layouts, *(each for knob in space.knobs for each in space.beside(space.default, knob))]
    trials = [planned(space.default, FIRST_TRIALS), *(planned(each, 1) for each in others)]
    if others:
        trials.append(planned(space.default, 2 * FEWEST_PAIRS, "the best and the default, alternating"))
    return Preview(space.untuned, trials, budget_minutes, findings)
