"""The resolver's answer, as plain data."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.parsing.recompute_modules import module_list
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.estimate import Estimate
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins, Why
from nemo_overlap.plan.records.run_estimate import RunEstimate
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import values_by_name


@dataclass(frozen=True)
class Plan:
    job: Job
    gpu: str
    layout: Layout
    overlap: OverlapSettings
    context: ContextParallelPlan
    schedule: Schedule
    recipe_settings: Pins  # of ObservedConfig; None leaves the library's default
    env: dict[str, str]
    whys: dict[str, Why]  # by the name of a value in `sections`
    findings: tuple[Finding, ...]
    predicted: Estimate
    run: RunEstimate | None = None  # for one of our recipes on real data

    # These five are for users, under the names of the JSON. Our own code reads the typed fields.

    @property
    def settings(self) -> dict[str, Any]:
        return values_by_name(self.overlap)

    @property
    def companions(self) -> dict[str, Any]:
        return dict(self.recipe_settings.by_name)

    @property
    def estimate(self) -> dict[str, Any]:
        return self.predicted.to_dict()

    @property
    def reasons(self) -> dict[str, str]:
        return {name: why.reason for name, why in self.whys.items()}

    @property
    def origins(self) -> dict[str, str]:
        return {name: why.origin for name, why in self.whys.items() if why.origin}

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    @property
    def subject(self) -> str:
        job = self.job
        return f"{job.recipe or 'job'} on {job.num_nodes} x {job.gpus_per_node} {self.gpu}, {job.precision}"

    @property
    def title(self) -> str:
        return f"{self.subject}: {self.layout}"

    @property
    def fingerprint(self) -> str:
        """Hashes what all ranks must agree on. Sites set some variables node by node, so those are left out."""
        shared = [self.gpu, self._layout_values(), self.settings, asdict(self.context), self.job.precision]
        return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:12]

    def _layout_values(self) -> dict[str, Any]:
        in_use = {name: value for name, value in asdict(self.layout).items() if value is not None}
        sizes = {each.name: each.of(self.job) for each in (Job.global_batch_size, Job.seq_length)}
        modules = {Layout.recompute_modules.name: module_list(self.layout.recompute_modules)}
        return in_use | modules | {"dp": self.layout.dp} | sizes

    def _schedule_values(self) -> dict[str, Any]:
        """Another recipe's schedule is its own, and is only checked."""
        in_use = {name: value for name, value in values_by_name(self.schedule).items() if value is not None}
        return in_use if self.job.plans_schedule else {}

    def sections(self) -> dict[str, dict[str, Any]]:
        """Returns every value that has a reason, grouped for display."""
        fixed = {Job.precision.name: self.job.precision, Job.grad_reduce_in_fp32.name: self.job.grad_reduce_in_fp32}
        return {
            "layout": self._layout_values() | fixed,
            "settings": self.settings,
            "context": self.context.values() if self.layout.cp > 1 else {},
            "companions": self.companions,
            "schedule": self._schedule_values(),
            "env": self.env,
        }

    def pins(self) -> Pins:
        """Returns every setting that the plan holds, each with its reason."""
        values = values_by_name(self.job) | values_by_name(self.layout) | self.settings | self.companions
        values |= self._schedule_values()
        return Pins(values, {name: self.whys.get(name, AS_IN_THE_RECIPE) for name in values})

    def to_dict(self) -> dict[str, Any]:
        """Returns what `explain --json` prints; docs/reference.md describes it."""
        return {
            "format": 1,
            "ok": self.ok,
            "recipe": self.job.recipe,
            **({"framework": self.job.framework} if self.job.on_bridge else {}),
            "gpu": self.gpu,
            "num_nodes": self.job.num_nodes,
            "num_gpus_per_node": self.job.gpus_per_node,
            **self.sections(),
            "reasons": self.reasons,
            "origins": self.origins,
            "findings": [asdict(finding) for finding in self.findings],
            "estimate": self.estimate,
            "context_parallel": self.context.to_dict(),
            **({"run": self.run.to_dict()} if self.run else {}),
        }

    def by_reason(self, values: dict[str, Any]) -> dict[Why, dict[str, Any]]:
        """Groups one section's values by their origin and reason."""
        groups: dict[Why, dict[str, Any]] = {}
        for name, value in values.items():
            groups.setdefault(self.whys[name], {})[name] = value
        return groups

    def with_findings(self, *findings: Finding) -> "Plan":
        return replace(self, findings=(*self.findings, *findings))

    def __str__(self) -> str:
        """Renders the plan as plain text, for job logs."""
        lines = [self.title]
        if estimates := [str(each) for each in (self.predicted.step, self.predicted.memory) if each]:
            lines.append(f"  Estimated: {'; '.join(estimates)}.")
        for section in self.sections().values():
            for why, values in self.by_reason(section).items():
                shown = " ".join(f"{name}={brief(value)}" for name, value in values.items())
                origin = f"({why.origin}) " if why.origin else ""
                lines.append(f"  {shown}  # {origin}{why.reason}")
        return "\n".join([*lines, *map(str, self.findings)])


def brief(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{layer}:{fields['method']}/{fields['num_sm']}" for layer, fields in value.items())
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    if isinstance(value, float):
        return f"{value:.10g}"  # a tenth of 3e-05 would print as 3.0000000000000004e-06
    return "-" if value is None else str(value)
