"""What a preflight found, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.plan import Plan

LIMIT = "emulator-limit"
UNSEEN = (
    "what kernels compute, and whether they exist for this GPU",
    "the order of work on streams",
    "an operator that mixes tensors of the host and of the GPU",
    "NCCL, the network, and whether the ranks' collectives match",
    "time",
    "fragmentation, and the memory of CUDA, NCCL and CUDA graphs' pools",
    "your data, and the checkpoint that the job starts from",
)


@dataclass(frozen=True)
class Collectives:
    """A rank's collectives of one kind in the second step."""

    kind: str  # tp, pp, cp, dp, ep or other
    op: str
    count: int
    bytes: int
    overlapped: bool | None  # None: it depends on streams, which the emulator does not model


@dataclass
class RankTrace:
    rank: int
    stage: int
    layers: int | None = None  # None where the model is not built from Megatron's decoder layers
    micro_batches: int = 0  # in the second step; 0 for a rank that was only built
    peak_memory_gib: float = 0.0
    estimated_memory_gib: float | None = None
    weights_updated: bool = False
    stale_weights: list[str] = field(default_factory=list)
    gradient_elements: int | None = None  # of the largest buffer that ranks share, without its largest weight
    deferred: bool = False
    paired_passes: int = 0  # forward passes that expert overlap ran beside a backward pass, in the second step
    blocking_exchanges: int = 0  # with another stage, in the second step
    optimizer_instances: int = 1  # between which it reduced gradients
    recomputed: list[str] = field(default_factory=list)  # the modules that its layers are built to run again
    formats: list[str] = field(default_factory=list)  # the quantised ones that its GEMMs read
    expert_kernels: list[str] = field(default_factory=list)  # that ran, by the name of their setting
    validated: bool = False
    saved: bool = False
    collectives: list[Collectives] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """What one rank's process reported."""

    trace: RankTrace | None  # None if it did not get to its end
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Preflight:
    """The answer of `preflight`.

    Attributes:
        findings: those of the plan, and then those of the run.
        ranks: the ranks that were stepped.
        stages: every pipeline stage that was built, by its first or last rank.
    """

    plan: Plan
    findings: tuple[Finding, ...]
    ranks: tuple[RankTrace, ...] = ()
    stages: tuple[RankTrace, ...] = ()

    @property
    def verdict(self) -> Literal["passed", "failed", "undecided"]:
        """Whether the job passed or failed.

        It is undecided if nothing is known to be wrong, but the emulator could not take the job to its end.
        """
        if any(finding.level == "error" for finding in self.findings):
            return "failed"
        return "undecided" if any(finding.code == LIMIT for finding in self.findings) else "passed"

    @property
    def ok(self) -> bool:
        return self.verdict == "passed"

    def to_dict(self) -> dict[str, Any]:
        """Returns what `nemo-overlap preflight --json` prints; docs/preflight.md describes it."""
        return {
            "format": 1,
            "ok": self.ok,
            "verdict": self.verdict,
            "findings": list(map(asdict, self.findings)),
            "plan": self.plan.to_dict(),
            "ranks": list(map(asdict, self.ranks)),
            "stages": [{"stage": stage.stage, "layers": stage.layers} for stage in self.stages],
            "unseen": list(UNSEEN),
        }
