"""What the worker is asked to run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.parsing.values import expand_spans, spans, word
from nemo_overlap.plan.records.plan import Plan

RUN_FOLDER = "run"  # in a rank's working folder, which is temporary
Stages = Literal["all"] | tuple[int, ...]


@dataclass(frozen=True)
class Submitted:
    """A recipe as a compute node would get it."""

    plan: Plan
    task: Task
    recipe: str  # as NeMo-Run serialises it
    ranks_per_stage: int  # the distance between the first ranks of two stages
    script: str | None = None  # the user's, if the recipe names something that it defines


@dataclass(frozen=True)
class Named:
    """One of our recipes, which the worker builds, so that the command need not import NeMo too."""

    recipe: str
    keys: dict[str, Any]  # with the GPU
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OnBridge:
    """One of our recipes under Megatron-Bridge, where the task says all."""

    plan: Plan
    task: Task


def parse_stages(value: Any) -> Stages:
    """Parses the pipeline stages to step besides the first and the last."""
    if value is None:
        return ()
    if isinstance(value, str) and word(value) == "all":
        return "all"
    try:
        return tuple(expand_spans(spans(value)))
    except ValueError as rule:
        raise JobError(error("bad-value", f"stages={value!r}: it {rule}, or all.")) from None


def stages_to_step(plan: Plan, asked: Stages) -> set[int]:
    pp = plan.layout.pp
    if asked == "all":
        return set(range(pp))
    if beyond := [stage for stage in asked if stage >= pp]:
        message = f"There is no stage {beyond[0]}: the plan has PP {pp}. Choose from 0 to {pp - 1}, or all."
        raise JobError(error("bad-value", message))
    return {0, pp - 1, *asked}


def require_one_gpu(gpu: str, rehearsal: bool) -> None:
    if rehearsal:
        raise JobError(error("bad-value", "Preflight runs the GPU job at full size. Leave out rehearse and emulate."))
    if gpu == "auto":
        raise JobError(
            error("bad-value", "Preflight emulates one GPU type, and none is named. Give one, such as h100.")
        )
