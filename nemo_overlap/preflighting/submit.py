"""Submits a recipe as PerfEnvPlugin does, to a node that is only emulated."""

import copy
import sys
from dataclasses import replace
from typing import Any

from fiddle import daglish
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap.graph.check import plan_for, read_for_gpu
from nemo_overlap.graph.late import prepare_for_node
from nemo_overlap.graph.pieces import require_configs
from nemo_overlap.mcore.access import class_of, get
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.preflighting.order import RUN_FOLDER, Submitted, require_one_gpu


def submit(graph: Any, gpu: str | None, env: dict[str, str]) -> Submitted:
    """Submits a copy, and leaves the graph as it is. `env` stands for the executor's variables."""
    reading = read_for_gpu(graph, gpu)
    job, request = replace(reading.job, launcher="torchrun"), replace(reading.request, env=env)
    require_one_gpu(job.gpu, job.rehearsal)
    reading = reading._replace(job=job, request=request)
    plan = plan_for(graph, reading)
    task = Task(replace(job, run_dir=RUN_FOLDER), request)
    if not plan.ok:
        return Submitted(plan, task, "", 0)

    graph = copy.deepcopy(graph)
    prepare_for_node(graph, reading, plan, task.digest)
    layout = plan.layout
    replicas_outermost = get(require_configs(graph).strategy, "use_tp_pp_dp_mapping")
    ranks_per_stage = layout.tp * layout.cp if replicas_outermost else layout.gpus // layout.pp
    return Submitted(plan, task, serialised(graph), ranks_per_stage, script_of(graph))


def serialised(graph: Any) -> str:
    try:
        saved: str = ZlibJSONSerializer().serialize(graph)
    except (TypeError, ValueError) as problem:
        cause = " ".join(str(problem).split())[:400]
        way_out = "Give it as a run.Config, of a class or function at the top level of a module."
        raise JobError(error("bad-value", f"NeMo-Run cannot submit this recipe: {cause} {way_out}")) from None
    return saved


def script_of(graph: Any) -> str | None:
    things = (thing for value, _ in daglish.iterate(graph) for thing in (value, class_of(value)))
    if not any(getattr(thing, "__module__", None) == "__main__" for thing in things):
        return None
    if script := getattr(sys.modules["__main__"], "__file__", None):
        return str(script)
    message = "The recipe names a class or function that has no file, so no job could import it. Move it to a module."
    raise JobError(error("bad-value", message))
