"""Holds the trainer's plan against the one that the node made for the recipe."""

from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, note, warning
from nemo_overlap.plan.keys import SETTINGS
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan, brief
from nemo_overlap.plan.resume import FROM_THE_RECORD
from nemo_overlap.plan.rules.nemo_quirks import BUCKET_SIZE_WHY
from nemo_overlap.plan.rules.variables import CONNECTIONS

_CHANGED = Why("It was set on the recipe after the node had made its plan.", "user")
_FOR_THE_CHECKPOINT = (FROM_THE_RECORD, BUCKET_SIZE_WHY)  # only the trainer knows that another recipe resumes


def with_planned_reasons(observed: Pins, booted: Plan) -> Pins:
    """Gives each value that the trainer finds on its configs the reason for which the node put it there."""
    planned = booted.pins()
    for setting in SETTINGS:
        if setting in observed and setting in planned:
            left_to_the_library = setting in booted.recipe_settings and planned[setting] is None
            as_planned = left_to_the_library or planned[setting] == observed[setting]
            observed = observed.pin(setting, observed[setting], planned.why(setting) if as_planned else _CHANGED)
    return observed


def differences(booted: Plan, live: Plan) -> Iterator[Finding]:
    before, now = booted.sections(), live.sections()
    for section, values in now.items():
        for name, value in values.items():
            planned = before[section].get(name)
            if planned == value or (section == "companions" and planned is None):
                continue
            if section != "env":
                change = f"The node planned {name}={brief(planned)}, and the trainer runs with {brief(value)}."
                report = note if live.whys[name] in _FOR_THE_CHECKPOINT else warning
                yield report("plan-changed", f"{change} {live.whys[name].reason}")
            elif name != CONNECTIONS:  # which has a finding of its own
                change = f"The trainer's plan has {name}={value}, but the node has set {brief(planned)}."
                yield warning("plan-changed", f"{change} Make your changes before PerfEnvPlugin, or as keys of exec.")
