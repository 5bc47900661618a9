"""What the models of memory and time predict."""

from dataclasses import asdict, dataclass, replace
from typing import Any

FRAGMENTATION = 0.09  # the measured peaks reserve 3% to 9% more than they allocate, and a job must survive the worst
CONTEXT_GIB = 3.0  # the CUDA context, libraries and NCCL's buffers: an allowance, not a measurement


def with_head_room_gib(tensors_gib: float) -> float:
    """Returns what a GPU must have, to hold that much in tensors."""
    return tensors_gib * (1 + FRAGMENTATION) + CONTEXT_GIB


@dataclass(frozen=True)
class Memory:
    """One rank's peak, in GiB."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    userbuffers: float

    @property
    def total_gib(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.userbuffers

    @property
    def with_head_room_gib(self) -> float:
        return with_head_room_gib(self.total_gib)

    def __str__(self) -> str:
        return f"{self.total_gib:.0f} GiB, or {self.with_head_room_gib:.0f} with room for CUDA, NCCL and fragmentation"


@dataclass(frozen=True)
class StepTime:
    """Seconds of one step, on the slowest stage."""

    compute_s: float  # with recompute
    bubble_s: float
    total_s: dict[str, float]  # communication, by tp, pp, dp, cp and ep
    exposed_s: dict[str, float]  # what each adds to the step, its drag on the compute beside it included
    launch_s: float  # the GPU waits for the host
    offload_s: float
    optimizer_s: float
    stragglers_s: float
    step_s: float
    tokens_per_s_per_gpu: float
    mfu: float

    @property
    def parts(self) -> dict[str, float]:
        """Splits `step_s` by where it goes."""
        return {
            "compute": self.compute_s,
            "bubble": self.bubble_s,
            **self.exposed_s,
            "launch": self.launch_s,
            "offload": self.offload_s,
            "optimizer": self.optimizer_s,
            "stragglers": self.stragglers_s,
        }

    def __str__(self) -> str:
        return f"{self.tokens_per_s_per_gpu:,.0f} tokens/s a GPU, {self.step_s:.2f} s a step, MFU {self.mfu:.0%}"

    def times(self, factor: float) -> "StepTime":
        """Returns a step that is so many times as long, in all its parts."""
        seconds: dict[str, Any] = {
            name: {kind: factor * each for kind, each in value.items()} if isinstance(value, dict) else factor * value
            for name, value in asdict(self).items()
            if name.endswith("_s")
        }
        return replace(self, **seconds, tokens_per_s_per_gpu=self.tokens_per_s_per_gpu / factor, mfu=self.mfu / factor)


@dataclass(frozen=True)
class Accuracy:
    """The step time's error on published runs of models like the job's, each of them left out of the fit."""

    model_class: str
    median_error: float
    p90_error: float
    unmeasured: tuple[str, ...]  # the ways in which the job is far from all those runs


@dataclass(frozen=True)
class Estimate:
    memory: Memory | None = None  # None for a job that cannot run, or that the models do not describe
    step: StepTime | None = None  # also None for a GPU without a quoted rate
    accuracy: Accuracy | None = None
    spare_memory_gib: float = 0  # the margin that the plan is to keep, beyond the head room
    correction: float | None = None  # the factor by which a tuned file's trials have scaled the step

    def to_dict(self) -> dict[str, Any]:
        memory, step = self.memory, self.step
        stored: dict[str, Any] = {
            "tokens_per_s_per_gpu": step.tokens_per_s_per_gpu if step else None,
            "step_s": step.step_s if step else None,
            "mfu": step.mfu if step else None,
            "peak_memory_gib": memory.total_gib if memory else None,
        }
        if memory:
            stored |= {"memory_gib": asdict(memory), "memory_with_head_room_gib": memory.with_head_room_gib}
        if self.spare_memory_gib:
            stored["spare_memory_gib"] = self.spare_memory_gib
        if self.correction:
            stored["correction"] = self.correction
        if step:
            stored |= {
                "step_parts_s": step.parts,
                "communication_s": step.total_s,
                "exposed_communication_s": step.exposed_s,
            }
        if step and self.accuracy:
            stored |= asdict(self.accuracy) | {"unmeasured": list(self.accuracy.unmeasured)}
        return stored
