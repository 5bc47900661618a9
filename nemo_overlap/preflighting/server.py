"""The worker's side: puts Transformer Engine's Python under Megatron, and answers one order after another."""

import contextlib
import gc
import runpy
import shutil
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from nemo_overlap.emulator import te_import
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting.order import Named, OnBridge, Stages, Submitted, stages_to_step
from nemo_overlap.preflighting.result import Outcome
from nemo_overlap.preflighting.watchdog import run_watched


def main(descriptor: str, te_source: str, folder: str) -> None:
    te_import.intercept(Path(te_source))
    connection = Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):  # the caller has gone
        while True:
            job, stages = connection.recv()
            try:
                connection.send(_answer(job, stages, Path(folder)))
            except JobError as problem:
                connection.send(problem)
    shutil.rmtree(folder, ignore_errors=True)  # a caller that was killed could not


def _answer(job: Submitted | Named | OnBridge, asked: Stages, folder: Path) -> tuple[Plan, list[Outcome]]:
    # Only now may Megatron be imported.
    from nemo_overlap.preflighting.rank import Framework, run_rank

    framework: Framework
    if isinstance(job, OnBridge):
        from nemo_overlap.bridge.without_gpu_packages import import_bridge

        import_bridge()
        from nemo_overlap.preflighting.bridge_rank import BridgeRank

        framework, ranks_per_stage = BridgeRank(), job.plan.layout.gpus // job.plan.layout.pp
    else:
        from nemo_overlap.preflighting.nemo_rank import NemoRank

        job = _as_on_a_node(job)
        framework, ranks_per_stage = NemoRank(job), job.ranks_per_stage
    gc.freeze()  # a collection in a rank would otherwise copy every page of the libraries
    plan = job.plan
    if not plan.ok:
        return plan, []

    stepped = stages_to_step(plan, asked)
    pp = plan.layout.pp
    ranks = {}
    for stage in sorted(range(pp), key=lambda stage: (stage not in stepped, -stage)):  # the slowest first
        rank = plan.layout.gpus - 1 if 0 < stage == pp - 1 else stage * ranks_per_stage
        ranks[rank] = partial(run_rank, job, framework, rank, stage in stepped, folder)
    return plan, run_watched(ranks)


def _as_on_a_node(job: Submitted | Named) -> Submitted:
    from nemo_overlap import recipes
    from nemo_overlap.preflighting.submit import submit

    if isinstance(job, Named):
        job = submit(getattr(recipes, job.recipe)(**job.keys), None, job.env)
    if job.script:  # as NeMo-Run does on a node
        defined = runpy.run_path(job.script, run_name="__external_main__")
        vars(sys.modules["__main__"]).update({name: v for name, v in defined.items() if not name.startswith("__")})
    return job
