"""What reading a recipe gives."""

from typing import NamedTuple

from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request


class Reading(NamedTuple):
    job: Job
    request: Request
    findings: list[Finding]  # what only the graph shows
    user_fields: list[str]  # the fields of one of our recipes that a plan must leave alone
