"""What `nemo-overlap tune` measured for one job on one kind of GPU."""

import statistics
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.setting import Setting, settings_of

DEFAULT = "default"  # the name of the candidate that is the job's plan without tuning
LAYOUT_KEYS = {setting.name: setting for setting in settings_of(Layout) if setting.parse}
# Two layouts that agree in these give each rank the same weights.
SHARDING: tuple[Setting[Any], ...] = (
    *(Layout.tp, Layout.pp, Layout.vp, Layout.cp, Layout.ep, Layout.etp, Layout.fsdp, Layout.pipeline_split),
)

Stage = Literal["screening", "confirmation"]
# slow: it was stopped early, well behind the best. departed: its loss or gradient norm was not the default's.
Outcome = Literal["measured", "slow", "departed", "crashed", "out_of_memory", "hung"]
# out_of_time: the budget ended before the search did. failed: the default did not train, or no longer.
State = Literal["running", "finished", "out_of_time", "failed"]


@dataclass(frozen=True)
class Candidate:
    """One way to run the job."""

    name: str
    keys: dict[str, Any]  # every key of the layout, and the overlap settings that are not left to the rules
    env: dict[str, str] = field(default_factory=dict)
    estimated_s: float | None = None
    step_s: float | None = None  # the median of its trials

    @property
    def is_plain_layout(self) -> bool:
        return not self.env and self.keys.keys() <= LAYOUT_KEYS.keys()

    @property
    def sharding(self) -> list[Any]:
        return [self.keys[setting.name] for setting in SHARDING]


@dataclass(frozen=True)
class Trial:
    """One short run of a candidate."""

    number: int
    candidate: str
    stage: Stage
    outcome: Outcome
    took_s: float  # from its launch until the next could start
    startup_s: float = 0  # until the end of its warm-up
    steps_s: list[float] = field(default_factory=list)  # after the warm-up
    losses: list[float | None] = field(default_factory=list)  # from the first step; None where not finite
    grad_norms: list[float | None] = field(default_factory=list)
    cause: str = ""

    @property
    def step_s(self) -> float:
        return statistics.median(self.steps_s)

    @property
    def broke(self) -> bool:
        return self.outcome == "crashed" or self.outcome == "hung"

    @property
    def is_timed(self) -> bool:
        return bool(self.steps_s) and (self.outcome == "measured" or self.outcome == "slow")


@dataclass(frozen=True)
class Tuning:
    recipe: str
    work: dict[str, Any]  # see `work_of`
    gpu: str
    num_nodes: int
    num_gpus_per_node: int
    global_batch_size: int
    libraries: dict[str, str]
    date: str
    state: State = "running"
    verdict: str = ""
    chosen: str = DEFAULT
    step_s: float | None = None  # of the chosen candidate
    gain: float | None = None  # in speed, of the best challenger over the default, in their alternating repeats
    gain_interval: list[float] = field(default_factory=list)  # of 95%
    asked: str = ""  # a digest of the request, by which the same command finds a tuning to go on with
    stated: dict[str, Any] = field(default_factory=dict)  # the overlap settings that the user gave, in every trial
    candidates: list[Candidate] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int, int]:
        return self.num_nodes, self.num_gpus_per_node, self.global_batch_size

    @property
    def has_answer(self) -> bool:
        return self.state == "finished" or self.state == "out_of_time"

    @property
    def title(self) -> str:
        work = f"{self.work.get(Job.precision.name)}, batch {self.global_batch_size}"
        return f"{self.recipe or 'job'} on {self.num_nodes} x {self.num_gpus_per_node} {self.gpu} ({work})"

    def candidate(self, name: str) -> Candidate:
        return next(each for each in self.candidates if each.name == name)

    def is_of_the_same_job(self, other: "Tuning") -> bool:
        return (self.work, self.gpu, self.size, self.libraries) == (other.work, other.gpu, other.size, other.libraries)


def work_of(job: Job) -> dict[str, Any]:
    """Describes the model and the shape of its work. Defaults are left out, so that a later release may add fields."""
    shape = {each.name: getattr(job.model, each.name) for each in fields(Model)}
    work = {each.name: shape[each.name] for each in fields(Model) if shape[each.name] != each.default}
    switches: tuple[Setting[Any], ...] = (Job.grad_reduce_in_fp32, Job.deterministic, Job.rehearsal, Job.emulated)
    work |= {each.name: True for each in switches if each.of(job)}
    work |= {"token_dropping": True} if job.config.moe_pad_expert_input_to_capacity else {}
    work |= {"adapters": True} if job.adapters else {}
    return work | {Job.seq_length.name: job.seq_length, Job.precision.name: job.precision}
