"""What a resumed run keeps from its record. Everything else is resolved afresh, for the GPU that it now has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.keys import MATHEMATICS
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import FULL_PRECISION, Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.resume_layout import resolve_for_checkpoint

FROM_THE_RECORD = Why("Kept from the run's record.", "record")


@dataclass(frozen=True)
class ResumeState:
    pins: Pins  # the settings that are declared as kept, with the values that the run had
    blend: Any = None  # its datasets and their weights
    reshardable: bool = False  # the checkpoint loads into any layout

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"pins": self.pins.by_name}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ResumeState":
        return cls(**stored | {"pins": Pins.named(stored["pins"], FROM_THE_RECORD)})

    def mathematics_for(self, request: Request) -> Pins:
        """Returns the keys that the resumed run takes from its record, because the request does not have them."""
        kept = self.pins.only(setting for setting in MATHEMATICS if setting not in request.pins)
        if kept.get(Job.precision) == FULL_PRECISION:  # a rehearsal's default, which no key names
            return kept.without([Job.precision])
        return kept


def resolve_resumed(job: Job, hardware: Hardware, request: Request, resumed: ResumeState | None) -> Plan:
    if resumed is None:
        return resolve(job, hardware, request)
    mathematics = resumed.mathematics_for(request) if job.recipe else Pins()
    job = replace(mathematics.laid_over(job), samples_per_gpu=None)
    if RunOptions.data_path in mathematics:
        job = replace(job, synthetic_data=False)
    if mathematics[RunOptions.token_dropping]:
        job = replace(job, config=replace(job.config, moe_pad_expert_input_to_capacity=True))

    plan = resolve_for_checkpoint(job, hardware, request.with_fallbacks(mathematics), resumed.pins, resumed.reshardable)
    return plan.with_findings(*_changed_mathematics(job, resumed.pins))


def _changed_mathematics(job: Job, before: Pins) -> Iterator[Finding]:
    for setting in settings_of(Job):
        if setting in before and setting.of(job) != before[setting]:
            message = f"The run had {setting.name}={before[setting]}, and continues with your {setting.of(job)}."
            yield warning("mathematics-changed", message)


