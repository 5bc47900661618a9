"""Tells a NeMo recipe from a Bridge job and from any other task. Only a recipe makes it import NeMo."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import fiddle as fdl
import nemo_run as run

from nemo_overlap.bridge.job import MODULE, describe_words
from nemo_overlap.plan.better_plans import better_plan_findings
from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.reading import Reading
from nemo_overlap.plan.resolve import resolve_before_launch


class Framework(NamedTuple):
    read: Callable[[Any, Pins], Reading]  # the pins are the executor's size
    plan: Callable[[Any, Reading], Plan]
    prepare: Callable[[Any, Reading, Plan, str], None]  # edits the task that is submitted with this digest


def framework_of(task: Any) -> Framework | None:
    if isinstance(task, run.Script):
        return Framework(_read_script, _plan_script, lambda *_: None) if _words_of(task) is not None else None
    if not (isinstance(task, fdl.Buildable) and "nemo.lightning" in sys.modules):  # a recipe has imported that
        return None
    from nemo_overlap.graph.check import plan_for
    from nemo_overlap.graph.late import prepare_for_node
    from nemo_overlap.graph.pieces import configs_of
    from nemo_overlap.graph.read import read_recipe

    return Framework(read_recipe, plan_for, prepare_for_node) if configs_of(task) else None


def words_that_a_shell_would_change(script: Any) -> Iterator[Finding]:
    """Without a launcher, NeMo-Run writes a script's arguments into the batch script as they are."""
    for word in _words_of(script) or []:
        if shlex.quote(word) != word:
            message = f"{word!r:.200} has characters that the batch script's shell would act on."
            yield error("bad-value", f"{message} Give the executor launcher='torchrun', which quotes them.")


def _words_of(script: Any) -> list[str] | None:
    return [str(word) for word in script.args] if script.m and script.path == MODULE else None


def _read_script(script: Any, size: Pins) -> Reading:
    return Reading(*describe_words(_words_of(script) or [], size), findings=[], user_fields=[])


def _plan_script(_: Any, reading: Reading) -> Plan:
    plan = resolve_before_launch(reading.job, reading.request, os.environ).with_findings(*reading.findings)
    return plan.with_findings(*better_plan_findings(plan, reading.request))
