"""The sub-commands. A JobError that escapes one means a wrong call. rich is imported only to print a table."""

import json
import os
import re
import shlex
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import nemo_overlap.recipes  # noqa: F401 (fills RECIPES)
from nemo_overlap.node.boot import boot, replace_process
from nemo_overlap.node.handoff import Node, Task
from nemo_overlap.node.probe import Probe, contradictions, probe
from nemo_overlap.plan.capacity import launch_keys
from nemo_overlap.plan.environment import MANAGED
from nemo_overlap.plan.files import read_mapping
from nemo_overlap.plan.findings import JobError, error, suggest
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.hardware import GPUS, Hardware
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import LAYOUT_KEYS, parse_keys
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.recipe import RECIPES, Recipe
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.resolve import resolve, resolve_before_launch
from nemo_overlap.plan.search import search
from nemo_overlap.plan.values import count, word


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
        from nemo_overlap.cli.render import print_recipes

        print_recipes(RECIPES.values())
    return 0


def explain(arguments: Namespace) -> int:
    """Print a job's plan, with the reason for every value."""
    job, request, probed = _read_job(arguments)
    plan = _plan(job, request, probed)
    if arguments.json:
        _print_json(plan.to_dict())
    else:
        from nemo_overlap.cli.render import print_plan

        print_plan(plan)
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

    plans: list[Plan] = []
    # More than asked for, since the overlap settings rule some out.
    for layout in search(job, hardware.gpu, request.layout, top=4 * top, context_keys=request.context):
        pins = {name: value for name, value in asdict(layout).items() if name in LAYOUT_KEYS}
        plan = resolve(job, hardware, replace(request, layout=pins), advise=False)
        if plan.ok:
            chosen = [name for name in pins if name not in request.layout]
            reasons = plan.reasons | dict.fromkeys(chosen, "A candidate of the search.")
            plans.append(replace(plan, reasons=reasons, origins=plan.origins | dict.fromkeys(chosen, "estimated")))
    plans = sorted(plans, key=lambda plan: plan.estimate["step_s"] or 0)[:top]
    findings = () if plans else _plan(job, request, probed).findings
    launch = [_launch_line(_read_keys(arguments), plan) for plan in plans]

    if arguments.json:
        candidates = [plan.to_dict() | {"launch": line} for plan, line in zip(plans, launch, strict=True)]
        _print_json({"format": 1, "candidates": candidates, "findings": list(map(asdict, findings))})
    else:
        from nemo_overlap.cli.render import print_candidates, print_findings

        print_candidates(plans, launch)
        print_findings(findings)
    return 0 if plans else 1


def preflight(arguments: Namespace) -> int:
    """Run the job at full size for two steps, on an emulated GPU. Takes about a minute."""
    from nemo_overlap.preflighting.order import Named, parse_stages, require_one_gpu, stages_to_step
    from nemo_overlap.preflighting.result import Preflight
    from nemo_overlap.preflighting.worker import Worker

    job, request, _ = _read_job(arguments)
    require_one_gpu(job.gpu, job.rehearsal)
    stages, plan = parse_stages(arguments.stages), _plan(job, request, None)
    if plan.ok:
        stages_to_step(plan, stages)  # before the slow imports, so that a mistake is reported at once
        if sys.stderr.isatty():
            print(f"Running {plan.title} on an emulated GPU ...", file=sys.stderr)
        with Worker(arguments.log) as worker:
            result = worker.run(Named(job.recipe, _read_keys(arguments), request.env), stages)
    else:
        result = Preflight(plan, plan.findings)
    if arguments.json:
        _print_json(result.to_dict())
    else:
        from nemo_overlap.cli.render import print_preflight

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
        from nemo_overlap.cli.render import print_findings, print_probe

        print_probe(node)
        print_findings(findings)
    return 0


def index_data(arguments: Namespace) -> int:
    """Build the data indices of a job beforehand. Needs NeMo and the data, but no GPU."""
    recipe, keys = _read_recipe(arguments.recipe), _read_keys(arguments)
    if not {"data_path", "dir"} <= keys.keys():
        raise JobError(error("bad-value", "Indices are for data_path, and go under dir. Give both, as the job will."))
    describe(recipe, keys)  # before the slow import, so that a mistake is reported at once
    from nemo_overlap.graph.index import build_index

    try:
        print(f"The indices are in {build_index(recipe, keys)}")
    except OSError as problem:
        raise JobError(error("bad-file", f"Cannot index {keys['data_path']}: {problem}")) from None
    return 0


def exec_command(arguments: Namespace) -> int:
    """Set the plan's variables for this node's GPU, then become the command after `--`."""
    if not arguments.command:
        raise JobError(error("bad-command", "Nothing to run. Put the command after `--`."))
    keys = _read_keys(arguments)
    job, request = describe(_read_recipe(arguments.recipe), keys)
    try:
        boot(Task(job, replace(request, env=_read_env(arguments)), keys))
        replace_process(arguments.command)
    except JobError as problem:
        print(problem, file=sys.stderr)
        return 1


def _plan(job: Job, request: Request, probed: Probe | None) -> Plan:
    if probed and not job.rehearsal:
        return Node(Task(job, request), probed, {}).plan(job, request)
    return resolve_before_launch(job, request, os.environ)  # a job inherits the submitting shell's variables


def _read_recipe(typed: str) -> Recipe:
    name = word(typed).replace("-", "_")
    if name not in RECIPES:
        raise JobError(error("unknown-recipe", f"{typed!r} is not a recipe. {suggest(name, RECIPES)}"))
    return RECIPES[name]


def _pairs(arguments: Namespace) -> list[tuple[str, str]]:
    # `tp = 2` arrives as three words.
    words = re.sub(r"\0(?=\s*=)|(?<==)\0(?![^\0]*=)", "", "\0".join(arguments.keys)).split("\0")
    if stray := [entry for entry in words if entry.strip() and "=" not in entry]:
        raise JobError(error("bad-value", f"{stray[0]!r} is not of the form key=value, such as tp=2."))
    return [(key.strip(), value.strip()) for key, _, value in (entry.partition("=") for entry in words) if key or value]


def _read_env(arguments: Namespace) -> dict[str, str]:
    """`NAME=value`, for a variable that the plan sets, stands for the executor's variable."""
    return {key.upper(): value for key, value in _pairs(arguments) if key.upper() in MANAGED}


def _read_keys(arguments: Namespace) -> dict[str, Any]:
    pairs = [(key, value) for key, value in _pairs(arguments) if key.upper() not in MANAGED]
    return parse_keys([*pairs, ("gpu", getattr(arguments, "gpu", None))])


def _read_job(arguments: Namespace) -> tuple[Job, Request, Probe | None]:
    recipe, keys = _read_recipe(arguments.recipe), _read_keys(arguments)
    probed = None
    if getattr(arguments, "hardware", None) is not None:
        probed = Probe.from_dict(read_mapping(arguments.hardware, "a hardware file"))
        keys = {"num_gpus_per_node": probed.count} | keys
    job, request = describe(recipe, keys)
    return job, replace(request, env=_read_env(arguments)), probed


def _launch_line(keys: dict[str, Any], plan: Plan) -> str:
    job = plan.job
    size = {"num_nodes": job.num_nodes, "num_gpus_per_node": job.gpus_per_node}
    # The `nemo` command cuts a factory's arguments at commas, so a table cannot be one of them.
    simple = {key: value for key, value in keys.items() if key != "tp_comm_overlap_cfg"}
    arguments = ",".join(f"{key}={value}" for key, value in (simple | size | launch_keys(plan.layout)).items())
    return f"nemo llm pretrain --factory {shlex.quote(f'{job.recipe}({arguments})')} -y run.executor=cluster"


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))
