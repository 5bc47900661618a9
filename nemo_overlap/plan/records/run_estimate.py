"""What a whole run on real data is predicted to take."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class SmallerRun:
    """The same run on fewer nodes."""

    num_nodes: int
    layout: str
    days: float | None  # for all its steps
    keeps_margin: bool


@dataclass(frozen=True)
class RunEstimate:
    steps: int
    tokens: int
    # Of the training steps alone. None without an estimate of a step.
    days: float | None
    gpu_hours: float | None
    validations: int
    checkpoint_gib: float
    most_checkpoints: int  # on the disk at one time
    milestones: int  # among those
    disk_gib: float
    host_gib_per_node: float  # while it saves or resumes
    # The rest takes searches, so only `explain` and `check` fill it in.
    margin_cost: float | None = None  # the share by which a step is longer than with spare_memory_gib=0
    smaller_node_counts: tuple[int, ...] | None = None  # on which the run could go on, the largest first
    smaller_runs: tuple[SmallerRun, ...] | None = None  # on the first few of those

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}


def in_short(tokens: float) -> str:
    """Writes a count of tokens as the key `tokens` takes it, to three digits."""
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if (scaled := float(f"{tokens / scale:.3g}")) >= 1:
            return f"{scaled:g}{suffix}"
    return f"{tokens:,.0f}"
