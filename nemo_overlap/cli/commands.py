"""The sub-commands. A JobError that escapes one means a wrong call. rich is imported only to print a table."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from nemo_overlap.bridge.job import describe_for_bridge
from nemo_overlap.cli.launch_line import launch_line, left_out
from nemo_overlap.command_line import factory_keys, read_env, read_keys, read_recipe, typed_pairs
from nemo_overlap.node.boot import boot, replace_process
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import Probe, contradictions, probe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.alternatives import with_alternatives
from nemo_overlap.plan.better_plans import better_plan_findings, smaller_gains
from nemo_overlap.plan.blend import blend_findings
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import key_name
from nemo_overlap.plan.parsing.files import read_mapping
from nemo_overlap.plan.parsing.values import count
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resolve import resolve, resolve_before_launch
from nemo_overlap.plan.search.layout_keys import keys_to_get, layout_keys
from nemo_overlap.plan.search.ranking import usable_layouts
from nemo_overlap.recipes import RECIPES
from nemo_overlap.versions import has_only_bridge, require_bridge

_A_CANDIDATE = Why("A candidate of the search.", "estimated")
_MOST_REFUSED = 100  # layouts that a search tries beyond those that it is to show


def list_recipes(arguments: Namespace) -> int:
    """List the recipes."""
    if arguments.json:
        entries = [
            {"name": recipe.name, "parameters": recipe.model.parameters, "published_on": recipe.published_on}
            | {key: getattr(recipe, key) for key in ("gpus", "global_batch_size", "seq_length")}
            for recipe in RECIPES.values()
        ]
        _print_json({"format": 1, "recipes": entries, "gpus": list(GPUS)})
    else:
        from nemo_overlap.cli.listings import print_recipes

        print_recipes(RECIPES.values())
    return 0


def explain(arguments: Namespace) -> int:
    """Say whether a job can run, how fast, with which settings, and why."""
    job, request, probed = _read_job(arguments)
    plan = _plan(job, request, probed)
    if arguments.json or arguments.all:
        plan = with_alternatives(plan, request, probed.gpu if probed else None)
    plan = plan.with_findings(*better_plan_findings(plan, request))
    if arguments.json:
        _print_json(plan.to_dict())
    elif arguments.all:
        from nemo_overlap.cli.plan_tables import print_in_full

        print_in_full(plan)
    else:
        from nemo_overlap.cli.plan_summary import print_summary

        print_summary(plan)
    return 0 if plan.ok else 1


def search_layouts(arguments: Namespace) -> int:
    """Rank the layouts that are valid and fit, by predicted speed."""
    job, request, probed = _read_job(arguments)
    try:
        top = count(1, 100_000)(arguments.top)
    except ValueError as rule:
        raise JobError(error("bad-value", f"--top {arguments.top}: it {rule}.")) from None
    if job.rehearsal or (job.gpu == "auto" and not probed):
        raise JobError(error("bad-value", "A search is for one GPU type. Give --gpu or --hardware, and no rehearse."))
    hardware = Hardware(probed.gpu if probed else GPUS[job.gpu])

    # A layout may still break a rule that the search does not know, such as one on the user's variables.
    layouts = islice(usable_layouts(job, hardware, request), top + _MOST_REFUSED)
    candidates = (request.with_fallbacks(layout_keys(layout).because(_A_CANDIDATE)) for layout in layouts)
    resolved = (resolve(job, hardware, candidate, advise=False) for candidate in candidates)
    plans = list(islice((plan for plan in resolved if plan.ok), top))
    tuned = resolve(job, hardware, request, advise=False) if RunOptions.tuned in request.pins else None
    if tuned and tuned.whys[Layout.tp.name].origin == "measured":  # the estimates alone may rank it lower
        plans = [tuned, *(plan for plan in plans if plan.layout != tuned.layout)]
    plans = sorted(plans, key=_step_s)[:top]
    keys, typed = factory_keys(arguments), {key_name(key): value for key, value in typed_pairs(arguments)}
    findings = tuple(left_out(keys, typed, request.env)) if plans else _plan(job, request, probed).findings
    if plans:
        findings += tuple(smaller_gains(plans[0], request.with_fallbacks(layout_keys(plans[0].layout))))
    launch = [launch_line(job, keys | keys_to_get(plan.layout, job, hardware, request), typed) for plan in plans]

    if arguments.json:
        entries = [plan.to_dict() | {"launch": line} for plan, line in zip(plans, launch, strict=True)]
        _print_json({"format": 1, "candidates": entries, "findings": list(map(asdict, findings))})
    else:
        from nemo_overlap.cli.listings import print_candidates
        from nemo_overlap.cli.render import print_findings

        print_candidates(plans, launch)
        print_findings(findings)
    return 0 if plans else 1


def preflight(arguments: Namespace) -> int:
    """Run the job at full size for two steps, on an emulated GPU. Takes about a minute."""
    from nemo_overlap.preflighting.order import (
        RUN_FOLDER,
        Named,
        OnBridge,
        parse_stages,
        require_one_gpu,
        stages_to_step,
    )
    from nemo_overlap.preflighting.result import Preflight
    from nemo_overlap.preflighting.worker import Worker

    job, request, _ = _read_job(arguments)
    require_one_gpu(job.gpu, job.rehearsal)
    stages, plan = parse_stages(arguments.stages), _plan(job, request, None)
    if plan.ok:
        stages_to_step(plan, stages)  # before the slow imports, so that a mistake is reported at once
        if sys.stderr.isatty():
            print(f"Running {plan.title} on an emulated GPU ...", file=sys.stderr)
        if job.on_bridge:
            require_bridge()
        on_bridge = OnBridge(plan, Task(replace(job, run_dir=RUN_FOLDER, launcher="torchrun"), request))
        named = Named(job.recipe, factory_keys(arguments).by_name, request.env)
        with Worker(arguments.log, job.on_bridge) as worker:
            result = worker.run(on_bridge if job.on_bridge else named, stages)
    else:
        result = Preflight(plan, plan.findings)
    if arguments.json:
        _print_json(result.to_dict())
    else:
        from nemo_overlap.cli.preflight_tables import print_preflight

        print_preflight(result)
    return {"passed": 0, "failed": 1, "undecided": 3}[result.verdict]


def probe_node(arguments: Namespace) -> int:
    """Report this node's GPUs, NVLink fabric and NICs."""
    try:
        node = probe()
    except JobError as problem:
        print(problem, file=sys.stderr)
        return 1
    findings = list(contradictions(node))
    if arguments.json:
        _print_json(node.to_dict() | {"findings": list(map(asdict, findings))})
    else:
        from nemo_overlap.cli.listings import print_probe
        from nemo_overlap.cli.render import print_findings

        print_probe(node)
        print_findings(findings)
    return 0


def index_data(arguments: Namespace) -> int:
    """Build the data indices of a job beforehand. Needs NeMo and the data, but no GPU."""
    recipe, keys = read_recipe(arguments), read_keys(arguments)
    if RunOptions.data_path not in keys or RunOptions.dir not in keys:
        raise JobError(error("bad-value", "Indices are for data_path, and go under dir. Give both, as the job will."))
    describe(recipe, keys)  # before the slow import, so that a mistake is reported at once
    from nemo_overlap.graph.index import build_index

    try:
        print(f"The indices are in {build_index(recipe, keys)}")
    except OSError as problem:
        raise JobError(error("bad-file", f"Cannot index {keys[RunOptions.data_path]}: {problem}")) from None
    return 0


def exec_command(arguments: Namespace) -> int:
    """Set the plan's variables for this node's GPU, then become the command after `--`."""
    if not arguments.command:
        raise JobError(error("bad-command", "Nothing to run. Put the command after `--`."))
    keys = read_keys(arguments)
    job, request = describe(read_recipe(arguments), keys)
    try:
        boot(Task(job, replace(request, env=read_env(arguments)), keys.by_name))
        replace_process(arguments.command)
    except JobError as problem:
        print(problem, file=sys.stderr)
        return 1


def _plan(job: Job, request: Request, probed: Probe | None) -> Plan:
    if probed and not job.rehearsal:
        blend = blend_findings(request.pins[RunOptions.data_path])
        return Node(Task(job, request), probed, {}).plan(job, request).with_findings(*blend)
    return resolve_before_launch(job, request, os.environ)  # a job inherits the submitting shell's variables


def _read_job(arguments: Namespace) -> tuple[Job, Request, Probe | None]:
    recipe, keys = read_recipe(arguments), read_keys(arguments)
    probed = None
    if getattr(arguments, "hardware", None) is not None:
        probed = Probe.from_dict(read_mapping(arguments.hardware, "a hardware file"))
        keys = Pins().pin(Job.gpus_per_node, probed.count, Why("The node has so many.", "derived")) | keys
    job, request = (describe_for_bridge if arguments.bridge or has_only_bridge() else describe)(recipe, keys)
    return job, replace(request, env=read_env(arguments)), probed


def _step_s(plan: Plan) -> float:
    return plan.predicted.step.step_s if plan.predicted.step else 0


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))
