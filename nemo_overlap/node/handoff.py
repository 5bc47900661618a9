"""What travels from the login node to the boot stage, and from the boot stage to the trainer.

Both are versioned JSON in an environment variable, which every executor and launcher passes on, and which needs no
shared folder. The first is compressed to base64, so that no shell can find anything in it to expand.
"""

import base64
import json
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nemo_overlap import __version__
from nemo_overlap.node import task_format_1, task_format_2
from nemo_overlap.node.probe import Probe, contradictions
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError, error, warning
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.site_network import SiteNetwork
from nemo_overlap.plan.resolve import rehearsal_hardware
from nemo_overlap.plan.resume import ResumeState, resolve_resumed

JOB_VARIABLE = "NEMO_OVERLAP_JOB"
NODE_VARIABLE = "NEMO_OVERLAP_NODE"
_FORMAT = 3


@dataclass(frozen=True)
class Submission:
    tasks: tuple[Task, ...]  # more than one for a NeMo-Run task group, whose tasks share an executor
    escaped: tuple[str, ...] = ()  # the executor's variables that are already protected from the shell
    version: str = __version__

    def encode(self) -> str:
        tasks = [task.to_dict() for task in self.tasks]
        stored = _dump({"tasks": tasks, "escaped": self.escaped, "version": self.version})
        return base64.b64encode(zlib.compress(stored.encode())).decode()

    @classmethod
    def decode(cls, encoded: str) -> "Submission":
        try:
            stored = json.loads(zlib.decompress(base64.b64decode(encoded)))
            if stored["format"] == 1:
                stored |= {"format": 2, "tasks": list(map(task_format_1.to_format_2, stored["tasks"]))}
            if stored["format"] == 2:
                stored |= {"format": 3, "tasks": list(map(task_format_2.to_format_3, stored["tasks"]))}
            _require_current_format(stored)
            return cls(tuple(map(Task.from_dict, stored["tasks"])), tuple(stored["escaped"]), stored["version"])
        except (ValueError, TypeError, KeyError, zlib.error) as problem:
            raise _unreadable(JOB_VARIABLE, problem) from None


@dataclass(frozen=True)
class Node:
    """What the boot stage knew. The plan is not stored: `resolve` is pure, and gives it again."""

    task: Task
    probe: Probe | None  # None in a rehearsal
    inherited_env: dict[str, str]
    resume_state: ResumeState | None = None  # from the run's record, if there is a checkpoint to resume from
    torch_version: tuple[int, int] | None = None
    in_time: bool = True  # False: there was no boot stage, and the process found this out for itself
    network: SiteNetwork = field(default_factory=SiteNetwork)
    libraries: dict[str, str] = field(default_factory=dict)

    @property
    def hardware(self) -> Hardware:
        hardware = Hardware(self.probe.gpu) if self.probe else rehearsal_hardware(self.task.job)
        return replace(
            hardware,
            inherited_env=self.inherited_env,
            torch_version=self.torch_version,
            network=self.network,
            libraries=self.libraries,
        )

    def plan(self, job: Job, request: Request) -> Plan:
        plan = resolve_resumed(job, self.hardware, request, self.resume_state)
        extra = list(contradictions(self.probe, job)) if self.probe else []
        if self.probe and job.gpu not in ("auto", plan.gpu):
            message = f"The job was checked for gpu={job.gpu}, but this is {plan.gpu}; the plan is for what is here."
            report = error if request.strict else warning
            extra.append(report("other-gpu", f"{message} Use gpu=auto to allow any."))
        return plan.with_findings(*extra)

    def booted_plan(self) -> Plan | None:
        """Makes the plan of the task that the node was booted for. A script has none."""
        return self.plan(self.task.job, self.task.request) if self.task.job else None

    def encode(self) -> str:
        resumed = self.resume_state
        return _dump(
            {
                "task": self.task.to_dict(),
                "probe": asdict(self.probe) if self.probe else None,
                "inherited_env": self.inherited_env,
                "resume_state": resumed.to_dict() if resumed else None,
                "torch_version": self.torch_version,
                "in_time": self.in_time,
                "network": asdict(self.network),
                "libraries": self.libraries,
            }
        )

    @classmethod
    def of_this_process(cls) -> "Node | None":
        if not (encoded := os.environ.get(NODE_VARIABLE)):
            return None
        try:
            stored = json.loads(encoded)
            _require_current_format(stored)
            probe, resumed, torch_version = stored["probe"], stored["resume_state"], stored["torch_version"]
            return cls(
                Task.from_dict(stored["task"]),
                Probe.from_dict({"format": 1, **probe}) if probe else None,
                stored["inherited_env"],
                ResumeState.from_dict(resumed) if resumed else None,
                tuple(torch_version) if torch_version else None,
                stored["in_time"],
                SiteNetwork(**stored.get("network", {})),
                stored.get("libraries", {}),
            )
        except (ValueError, TypeError, KeyError) as problem:
            raise _unreadable(NODE_VARIABLE, problem) from None


def _dump(stored: dict[str, Any]) -> str:
    return json.dumps({"format": _FORMAT, **stored}, separators=(",", ":"))


def _require_current_format(stored: dict[str, Any]) -> None:
    if stored["format"] != _FORMAT:
        raise ValueError(f"it has format {stored['format']}, and this version reads format {_FORMAT}")


def _unreadable(variable: str, problem: Exception) -> JobError:
    message = f"Cannot read {variable}: {problem}. Use the same nemo-overlap here as at submission, and submit again."
    return JobError(error("bad-handoff", message))
