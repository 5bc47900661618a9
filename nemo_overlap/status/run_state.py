"""The answer to "how is my run?", as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nemo_overlap.node.attempts import Cause
from nemo_overlap.plan.findings import Finding

State = Literal["running", "finished", "stopped", "failed"]


@dataclass
class Status:
    """What is not known is None. docs/status.md describes each field."""

    folder: str
    state: State
    detail: str | None = None  # what it is doing, or what stopped it
    cause: Cause | None = None
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    step_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    planned_step_s: float | None = None
    planned_tokens_per_s_per_gpu: float | None = None
    checkpoints: list[int] = field(default_factory=list)
    restarts: int | None = None
    last_failure: str | None = None  # of an earlier attempt
    running_s: float | None = None
    training_share: float | None = None
    updated: float | None = None
    slurm_job: str | None = None
    logs: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def time_left_s(self) -> float | None:
        step_s = self.step_s or self.planned_step_s
        if self.step is None or self.max_steps is None or step_s is None:
            return None
        return max(0, self.max_steps - self.step) * step_s

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self), "time_left_s": self.time_left_s}
