"""What travels from the login node to the boot stage, and from the boot stage to the trainer.

Both are versioned JSON in an environment variable, which every executor and launcher passes on, and which needs no
shared folder. The first is compressed to base64, so that no shell can find anything in it to expand.
"""

import base64
import hashlib
import json
import os
import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any

from nemo_overlap import __version__
from nemo_overlap.node.probe import Probe, contradictions
from nemo_overlap.plan.findings import JobError, error, warning
from nemo_overlap.plan.hardware import Hardware
from nemo_overlap.plan.job import Job, Knobs, Model, Variant
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.resolve import rehearsal_hardware
from nemo_overlap.plan.resume import resolve_resumed

JOB_VARIABLE = "NEMO_OVERLAP_JOB"
NODE_VARIABLE = "NEMO_OVERLAP_NODE"
_FORMAT = 1


@dataclass(frozen=True)
class Task:
    job: Job | None  # None for a script, of which we know at most `request.layout`
    request: Request
    keys: dict[str, Any] | None = None  # those given to `nemo-overlap exec`; None if the task was submitted
    # The saved recipe finds its task by this. It is stored, because a later release would hash other fields.
    digest: str = ""

    def __post_init__(self) -> None:
        if not self.digest:
            object.__setattr__(self, "digest", _digest_of(asdict(self)))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Task":
        if job := stored["job"]:
            variants = tuple(Variant(**variant) for variant in job["variants"])
            typed = {"model": Model(**job["model"]), "knobs": Knobs(**job["knobs"]), "pinned": tuple(job["pinned"])}
            job = Job(**job | typed | {"variants": variants})
        return cls(job, Request(**stored["request"]), stored["keys"], stored.get("digest") or _digest_of(stored))


def _digest_of(task: dict[str, Any]) -> str:
    content = {name: task[name] for name in ("job", "request", "keys")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Submission:
    tasks: tuple[Task, ...]  # more than one for a NeMo-Run task group, whose tasks share an executor
    escaped: tuple[str, ...] = ()  # the executor's variables that are already protected from the shell
    version: str = __version__

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(_dump(self).encode())).decode()

    @classmethod
    def decode(cls, encoded: str) -> "Submission":
        try:
            stored = _load(zlib.decompress(base64.b64decode(encoded)))
            return cls(tuple(map(Task.from_dict, stored["tasks"])), tuple(stored["escaped"]), stored["version"])
        except (ValueError, TypeError, KeyError, zlib.error) as problem:
            raise _unreadable(JOB_VARIABLE, problem) from None


@dataclass(frozen=True)
class Node:
    """What the boot stage knew. The plan is not stored: `resolve` is pure, and gives it again."""

    task: Task
    probe: Probe | None  # None in a rehearsal
    inherited_env: dict[str, str]
    kept: dict[str, dict[str, Any]] | None = None  # from the run's record, if there is a checkpoint to resume from
    torch_version: tuple[int, int] | None = None
    in_time: bool = True  # False: there was no boot stage, and the process found this out for itself

    @property
    def hardware(self) -> Hardware:
        hardware = Hardware(self.probe.gpu) if self.probe else rehearsal_hardware(self.task.job)
        return replace(hardware, inherited_env=self.inherited_env, torch_version=self.torch_version)

    def plan(self, job: Job, request: Request) -> Plan:
        plan = resolve_resumed(job, self.hardware, request, self.kept)
        extra = list(contradictions(self.probe, job)) if self.probe else []
        if self.probe and job.gpu not in ("auto", plan.gpu):
            message = f"The job was checked for gpu={job.gpu}, but this is {plan.gpu}; the plan is for what is here."
            extra.append((error if request.strict else warning)("other-gpu", f"{message} Use gpu=auto to allow any."))
        return replace(plan, findings=(*plan.findings, *extra))

    def encode(self) -> str:
        return _dump(self)

    @classmethod
    def of_this_process(cls) -> "Node | None":
        if not (encoded := os.environ.get(NODE_VARIABLE)):
            return None
        try:
            stored = _load(encoded)
            probe = stored["probe"] and Probe.from_dict({"format": 1, **stored["probe"]})
            torch_version = stored["torch_version"] and tuple(stored["torch_version"])
            task, inherited, kept = Task.from_dict(stored["task"]), stored["inherited_env"], stored["kept"]
            return cls(task, probe, inherited, kept, torch_version, stored["in_time"])
        except (ValueError, TypeError, KeyError) as problem:
            raise _unreadable(NODE_VARIABLE, problem) from None


def _dump(record: Submission | Node) -> str:
    return json.dumps({"format": _FORMAT, **asdict(record)}, separators=(",", ":"))


def _load(encoded: str | bytes) -> Any:
    stored = json.loads(encoded)
    if stored["format"] != _FORMAT:
        raise ValueError(f"it has format {stored['format']}, and this version reads format {_FORMAT}")
    return stored


def _unreadable(variable: str, problem: Exception) -> JobError:
    message = f"Cannot read {variable}: {problem}. Use the same nemo-overlap here as at submission, and submit again."
    return JobError(error("bad-handoff", message))
