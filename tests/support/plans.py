"""Plans from keys, without NeMo."""

import csv
from dataclasses import replace
from itertools import islice

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.layout import END_STAGES, make_layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.search.ranking import fit_to_memory, search
from nemo_overlap.recipes import RECIPES
from tests.support.commands import ROOT


def job_and_request(name="llama3_70b", **keys):
    return describe(RECIPES[f"{name}_perf"], user_pins(keys))


def plan_of(name="llama3_70b", gpu="h100", *, job=None, config=None, request=None, hardware=None, **keys):
    """`job`, `config`, `request` and `hardware` override fields that no key reaches. `config` is the user's."""
    described, asked = job_and_request(name, gpu=gpu, **keys)
    overrides = Pins.named(config or {})
    observed = overrides.without(END_STAGES).by_name
    described = replace(described, config=replace(described.config, **observed), **job or {})
    asked = asked.with_pins(overrides.only([*END_STAGES, *settings_of(RecipeSettings)]))
    return resolve(described, Hardware(GPUS[gpu], **hardware or {}), replace(asked, **request or {}))


def layout_of(job, values):
    return make_layout(job, Pins.named(values))


def ranked(job, gpu, pins, top=None):
    return list(islice(search(job, Hardware(gpu), Request(Pins.named(pins))), top))


def fitted_to_memory(job, gpu, layout, pins):
    return fit_to_memory(job, Hardware(gpu), Request(Pins.named(pins)), layout)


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
