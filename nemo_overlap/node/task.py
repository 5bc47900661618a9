"""One task of a submission, and its stored form. Saved jobs hold that form, so every format must stay readable."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from nemo_overlap.plan.records.job import Job, Variant
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import SET_BY_USER, Pins, Why
from nemo_overlap.plan.records.request import Request

Stored = dict[str, Any]


@dataclass(frozen=True)
class Task:
    job: Job | None  # None for a script, of which we know at most the request's layout
    request: Request
    keys: dict[str, Any] | None = None  # those given to `nemo-overlap exec`; None if the task was submitted
    # The saved recipe finds its task by this. It is stored, because a later release would hash other fields.
    digest: str = ""

    def __post_init__(self) -> None:
        if not self.digest:
            object.__setattr__(self, "digest", digest_of(self.to_dict()))

    @property
    def submitted(self) -> bool:
        return self.keys is None

    @property
    def keys_digest(self) -> str:
        """Changes with the keys and the node count, but not with the executor's variables or with our release."""
        stated = [self.request.pins.without_none().by_name, self.job and self.job.num_nodes]
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:12]

    def to_dict(self) -> Stored:
        request = _changed_fields(self.request) | {"pins": _pins_to_dict(self.request.pins)}
        job = _job_to_dict(self.job) if self.job else None
        return {"job": job, "request": request, "keys": self.keys, "digest": self.digest}

    @classmethod
    def from_dict(cls, stored: Stored) -> "Task":
        job = _job_from_dict(stored["job"]) if stored["job"] else None
        request = Request(**stored["request"] | {"pins": _pins_from_dict(stored["request"]["pins"])})
        return cls(job, request, stored["keys"], stored["digest"])


def digest_of(task: Stored) -> str:
    content = {name: task[name] for name in ("job", "request", "keys")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _changed_fields(record: Any) -> Stored:
    """Leaves out the fields that have their default, so that a node with an older release can read most jobs."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {field.name: values[field.name] for field in fields(record) if values[field.name] != field.default}


def _job_to_dict(job: Job) -> Stored:
    return _changed_fields(job) | {
        "model": _changed_fields(job.model),
        "variants": [_changed_fields(variant) | {"layout": variant.layout.by_name} for variant in job.variants],
        "config": _changed_fields(job.config),
    }


def _job_from_dict(stored: Stored) -> Job:
    variants = tuple(Variant(**each | {"layout": Pins.named(each["layout"])}) for each in stored["variants"])
    nested: Stored = {
        "model": Model(**stored["model"]),
        "variants": variants,
        "config": ObservedConfig(**stored["config"]),
    }
    return Job(**stored | nested)


def _pins_to_dict(pins: Pins) -> Stored:
    return {"values": pins.by_name, "whys": {name: why for name, why in pins.whys.items() if why != SET_BY_USER}}


def _pins_from_dict(stored: Stored) -> Pins:
    whys = {name: Why(*stored["whys"].get(name, SET_BY_USER)) for name in stored["values"]}
    return Pins(stored["values"], whys)
