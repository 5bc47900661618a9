"""One rank of a preflight, from the boot stage to the end of training. Its process is not used again."""

import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import fiddle as fdl
import nemo_run as run
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap.emulator import gpu as emulated_gpu
from nemo_overlap.emulator.device import Board
from nemo_overlap.node.boot import boot
from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting import changes
from nemo_overlap.preflighting.failure import explain_failure, limits_met
from nemo_overlap.preflighting.observer import Observer
from nemo_overlap.preflighting.order import Submitted
from nemo_overlap.preflighting.result import LIMIT, Outcome
from nemo_overlap.training import ranks


def run_rank(job: Submitted, rank: int, steps: bool, folder: Path, finish: Callable[[Outcome], None]) -> None:
    """Runs one rank. Without `steps`, it ends once the model and the optimizer are built."""

    def report(problem: BaseException | None = None) -> None:
        if problem:
            traceback.print_exception(problem)
        sys.stdout.flush()
        sys.stderr.flush()
        if problem:
            finish(Outcome(None, explain_failure(problem, rank)))
        finish(Outcome(observer.trace(), (*observer.findings(), *limits_met(), *unchecked)))

    observer = Observer(job.plan, steps, report)
    unchecked: list[Finding] = []
    try:
        _become_rank(job, rank)
        graph = fdl.cast(run.Partial, ZlibJSONSerializer().deserialize(job.recipe))
        unchecked += [warning(LIMIT, message) for message in changes.unchecked(graph)]
        os.chdir(tempfile.mkdtemp(dir=folder))
        changes.edit_recipe(graph, job.plan)
        changes.write_no_tensors()
        ranks.rendezvous = lambda timeout_s: None  # type: ignore[assignment]  # there is no other rank to meet
        gc.freeze = gc.unfreeze = lambda: None  # after each graph, Megatron would thaw and scan all the libraries
        train = fdl.build(graph)
        train.keywords["trainer"].callbacks.insert(0, observer)
        train()
    except BaseException as problem:
        report(problem)
    report()


def _become_rank(job: Submitted, rank: int) -> None:
    gpu, per_node = GPUS[job.plan.gpu], job.plan.job.gpus_per_node
    os.environ.update(_as_under_torchrun(job.plan, rank))
    memory_mib = int(gpu.memory_gib * 1024)
    boot(job.task, probed=Probe(gpu.key, gpu.capability, memory_mib, per_node, "emulated" if gpu.rack_scale else None))
    emulated_gpu.install(Board(gpu.key, gpu.capability, memory_mib * 1024**2, per_node, gpu.multicast), computes=False)


def _as_under_torchrun(plan: Plan, rank: int) -> dict[str, str]:
    node, local_rank = divmod(rank, plan.job.gpus_per_node)
    values = {
        "TORCHELASTIC_RUN_ID": "preflight",
        "MASTER_ADDR": "127.0.0.1",  # nothing connects to it
        "MASTER_PORT": 0,
        "WORLD_SIZE": plan.job.gpus,
        "LOCAL_WORLD_SIZE": plan.job.gpus_per_node,
        "RANK": rank,
        "GROUP_RANK": node,
        "LOCAL_RANK": local_rank,
    }
    return {name: str(value) for name, value in values.items()}
