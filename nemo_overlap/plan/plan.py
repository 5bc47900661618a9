"""The resolver's answer, as plain data."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from nemo_overlap.plan.context import Context
from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout


@dataclass(frozen=True)
class Plan:
    job: Job
    gpu: str
    layout: Layout
    settings: dict[str, Any]  # the callback's twelve arguments
    context: Context
    companions: dict[str, Any]  # other NeMo settings of our recipes; None leaves the library's default
    env: dict[str, str]
    reasons: dict[str, str]
    origins: dict[str, str]
    findings: tuple[Finding, ...]
    estimate: dict[str, Any]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    @property
    def title(self) -> str:
        job = self.job
        size = f"{job.num_nodes} x {job.gpus_per_node} {self.gpu}"
        return f"{job.recipe or 'job'} on {size}, {job.precision}: {self.layout}"

    @property
    def fingerprint(self) -> str:
        """Equal on all ranks that can train together. Sites set some variables node by node, so those are left out."""
        shared = [self.gpu, self._layout_values(), self.settings, asdict(self.context), self.job.precision]
        return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:12]

    def _layout_values(self) -> dict[str, Any]:
        fixed = {"global_batch_size": self.job.global_batch_size, "seq_length": self.job.seq_length}
        return asdict(self.layout) | {"dp": self.layout.dp} | fixed

    def sections(self) -> dict[str, dict[str, Any]]:
        """Every value that has a reason, grouped for display."""
        fixed = {"precision": self.job.precision, "grad_reduce_in_fp32": self.job.grad_reduce_in_fp32}
        return {
            "layout": self._layout_values() | fixed,
            "settings": self.settings,
            "context": self.context.values() if self.layout.cp > 1 else {},
            "companions": self.companions,
            "env": self.env,
        }

    def to_dict(self) -> dict[str, Any]:
        """What `explain --json` prints; docs/commands.md describes it."""
        return {
            "format": 1,
            "ok": self.ok,
            "recipe": self.job.recipe,
            "gpu": self.gpu,
            "num_nodes": self.job.num_nodes,
            "num_gpus_per_node": self.job.gpus_per_node,
            **self.sections(),
            "reasons": self.reasons,
            "origins": self.origins,
            "findings": [asdict(finding) for finding in self.findings],
            "estimate": self.estimate,
            "context_parallel": self.context.to_dict(),
        }

    def by_reason(self, values: dict[str, Any]) -> list[tuple[dict[str, Any], str, str]]:
        """One section's values, in groups that share an origin and a reason."""
        groups: dict[tuple[str, str], dict[str, Any]] = {}
        for name, value in values.items():
            groups.setdefault((self.origins.get(name, ""), self.reasons[name]), {})[name] = value
        return [(group, origin, reason) for (origin, reason), group in groups.items()]

    def __str__(self) -> str:
        """Plain text, for job logs."""
        lines = [self.title]
        for section in self.sections().values():
            for values, origin, reason in self.by_reason(section):
                shown = " ".join(f"{name}={brief(value)}" for name, value in values.items())
                lines.append(f"  {shown}  # {f'({origin}) ' if origin else ''}{reason}")
        return "\n".join([*lines, *map(str, self.findings)])


def brief(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{layer}:{fields['method']}/{fields['num_sm']}" for layer, fields in value.items())
    return "-" if value is None else str(value)
