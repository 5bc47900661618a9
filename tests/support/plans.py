"""Plans from keys, without NeMo."""

import csv
from dataclasses import replace

import nemo_overlap.recipes  # noqa: F401 (fills RECIPES)
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.hardware import GPUS, Hardware
from nemo_overlap.plan.keys import parse_keys
from nemo_overlap.plan.recipe import RECIPES
from nemo_overlap.plan.resolve import resolve
from tests.support.commands import ROOT


def plan_of(name="llama3_70b", gpu="h100", *, job=None, knobs=None, request=None, hardware=None, **keys):
    """`job`, `knobs`, `request` and `hardware` override fields that no key reaches."""
    described, asked = describe(RECIPES[f"{name}_perf"], parse_keys({"gpu": gpu, **keys}))
    described = replace(described, knobs=replace(described.knobs, **knobs or {}), **job or {})
    return resolve(described, Hardware(GPUS[gpu], **hardware or {}), replace(asked, **request or {}))


def codes(plan, *levels):
    """The codes of the errors and warnings, or of the given levels."""
    return {finding.code for finding in plan.findings if finding.level in (levels or ("error", "warning"))}


def message(plan, code):
    return next(finding.message for finding in plan.findings if finding.code == code)


def published(file):
    with (ROOT / "benchmarks/data" / file).open() as rows:
        return list(csv.DictReader(rows))


def keys_of(row):
    """The keys that ask for a published row's job, without its layout."""
    per_node = GPUS[row["gpu"]].gpus_per_node
    sizes = dict(num_nodes=int(row["gpus"]) // per_node, global_batch_size=row["gbs"], seq_length=row["seq"])
    return dict(name=row["model"], gpu=row["gpu"], precision=row["precision"], **sizes)
