"""The candidates of a tuning. Each has passed the same rules as a job, and none touches what the user has set."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from nemo_overlap.plan.estimate.accuracy import accuracy_for
from nemo_overlap.plan.findings import raise_errors
from nemo_overlap.plan.measured import firm_pins, with_candidate
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, layout_pins, make_layout
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.tuning import DEFAULT, LAYOUT_KEYS, Candidate
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.search.layout_keys import layout_keys
from nemo_overlap.plan.search.ranking import usable_layouts
from nemo_overlap.tuning.knobs import KNOBS, Knob

MOST_LAYOUTS = 8  # besides the default
_MOST_RANKED = 60
IN_A_TRIAL = "A trial of `nemo-overlap tune`."


class Space:
    """Raises JobError if the job cannot run as it is."""

    knobs = KNOBS

    def __init__(self, job: Job, hardware: Hardware, request: Request) -> None:
        self._job, self._hardware, self._request = job, hardware, request
        self.untuned = resolve(job, hardware, request)
        raise_errors(self.untuned.findings)
        self.default = self._with_estimate(Candidate(DEFAULT, layout_keys(self.untuned.layout).by_name))
        self._doubts = _doubts(self.untuned) | _doubts(self.plan_of(self.default))

    def plan_of(self, candidate: Candidate, job: Job | None = None) -> Plan:
        request = with_candidate(self._request, candidate.keys, candidate.env, IN_A_TRIAL)
        return resolve(job or self._job, self._hardware, request, advise=False)

    @cached_property
    def layouts(self) -> list[Candidate]:
        """Lists the other layouts, the likeliest first."""
        found = {_name_of(self.untuned.layout): self.default}
        for layout in self._neighbours() if self._job.rehearsal else self._ranked():
            candidate = Candidate(_name_of(layout), layout_keys(layout).by_name)
            if len(found) <= MOST_LAYOUTS and candidate.name not in found and self._works(candidate):
                found[candidate.name] = self._with_estimate(candidate)
        return list(found.values())[1:]

    def beside(self, candidate: Candidate, knob: Knob) -> list[Candidate]:
        """Lists the candidates that differ from this one in one knob."""
        others = []
        for shown, values in knob.changes(self.plan_of(candidate)):
            env = {name: value for name, value in values.items() if name.isupper()}
            keys = {name: value for name, value in values.items() if name not in env}
            words = [word for word in candidate.name.split(", ") if not word.startswith(f"{knob.name}=")]
            name = ", ".join([*words, f"{knob.name}={shown}"])
            if self._works(other := Candidate(name, candidate.keys | keys, candidate.env | env)):
                others.append(self._with_estimate(other))
        return others

    def in_force(self, candidate: Candidate) -> tuple[Any, ...]:
        """Returns what is equal for two candidates that run alike."""
        plan = self.plan_of(candidate)
        return plan.fingerprint, *sorted(plan.env.items())

    def _works(self, candidate: Candidate) -> bool:
        """Tells whether a job would get all of the candidate's values, with no warning that the default is spared."""
        plan = self.plan_of(candidate)
        granted = plan.pins().by_name | plan.env
        is_granted = all(granted.get(name) == value for name, value in (candidate.keys | candidate.env).items())
        return plan.ok and is_granted and _doubts(plan) <= self._doubts

    def _with_estimate(self, candidate: Candidate) -> Candidate:
        step = self.plan_of(candidate, replace(self._job, synthetic_data=True)).predicted.step
        return replace(candidate, estimated_s=float(f"{step.step_s:.5g}") if step else None)

    def _ranked(self) -> list[Layout]:
        """Lists those that the planner cannot tell from its best. Other sizes come before variations of the same."""
        job, hardware = self._job, self._hardware
        if not (job.variants or job.searches):
            return []
        close: list[Layout] = []
        limit_s = math.inf
        for layout in islice(usable_layouts(job, hardware, self._request), _MOST_RANKED):
            if step := self.plan_of(Candidate("", layout_keys(layout).by_name)).predicted.step:
                limit_s = min(limit_s, step.step_s * (1 + accuracy_for(job, hardware.gpu).p90_error))
                if step.step_s > limit_s:
                    break
            close.append(layout)
        seen = [_sizes(self.untuned.layout), *map(_sizes, close)]
        order = sorted(range(len(close)), key=lambda at: (at > 0, seen[: at + 1].count(seen[at + 1])))
        return [close[at] for at in order]

    def _neighbours(self) -> Iterator[Layout]:
        """No estimate ranks a rehearsal's layouts, so it tries no pipeline, a longer one, and TP in its place."""
        layout, own = self.untuned.layout, firm_pins(self._request).only(LAYOUT_KEYS.values())
        sizes = layout_pins(tp=layout.tp, pp=layout.pp, vp=layout.vp, cp=layout.cp, ep=layout.ep)
        sizes |= layout_pins(micro_batch_size=layout.micro_batch_size)
        for step in (layout_pins(pp=1, vp=1), layout_pins(pp=2 * layout.pp), layout_pins(tp=2 * layout.tp, pp=1, vp=1)):
            other = make_layout(self._job, sizes | step | own)
            if other.pp == 1:  # it has no bubble to keep small, and gradients leave only during the last micro-batch
                step |= layout_pins(micro_batch_size=max(1, self._job.global_batch_size // other.dp))
            yield make_layout(self._job, sizes | step | own)


def _doubts(plan: Plan) -> set[str]:
    return {finding.code for finding in plan.findings if finding.level != "note"}


def _sizes(layout: Layout) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.cp, layout.ep, layout.etp, layout.fsdp


def _name_of(layout: Layout) -> str:
    words = [str(layout), f"MBS{layout.micro_batch_size}"]
    extras = {
        "ETP": layout.etp != layout.tp and layout.etp,
        "recompute:": layout.recompute != "none" and (layout.recompute_layers or layout.recompute_modules),
        "offload:": layout.offload_layers,
    }
    return " ".join([*words, *(f"{name}{value}" for name, value in extras.items() if value)])
