"""One rank of a preflight, from the boot stage to the end of training. Its process is not used again."""

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from nemo_overlap.emulator import gpu as emulated_gpu
from nemo_overlap.emulator.device import Board
from nemo_overlap.node.boot import boot
from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting.failure import explain_failure, limits_met
from nemo_overlap.preflighting.order import OnBridge, Submitted
from nemo_overlap.preflighting.result import Outcome
from nemo_overlap.preflighting.tracing import Tracing


class Framework(Protocol):
    def findings(self) -> list[Finding]: ...

    def train(
        self, steps: bool, tracing: Tracing, folder: Path, report: Callable[[BaseException | None], None]
    ) -> None:
        """Without `steps`, it reports once the model and the optimizer are built. `report` ends the process."""


def run_rank(
    job: Submitted | OnBridge,
    framework: Framework,
    rank: int,
    steps: bool,
    folder: Path,
    finish: Callable[[Outcome], None],
) -> None:
    def report(problem: BaseException | None = None) -> None:
        if problem:
            traceback.print_exception(problem)
        sys.stdout.flush()
        sys.stderr.flush()
        if problem:
            finish(Outcome(None, explain_failure(problem, rank)))
        finish(Outcome(tracing.trace(), (*framework.findings(), *limits_met())))

    tracing = Tracing()
    try:
        _become_rank(job, rank, folder)
        framework.train(steps, tracing, folder, report)
    except BaseException as problem:
        report(problem)
    report()


def _become_rank(job: Submitted | OnBridge, rank: int, folder: Path) -> None:
    gpu, per_node = GPUS[job.plan.gpu], job.plan.job.gpus_per_node
    os.environ.update(_as_under_torchrun(job.plan, rank))
    memory_mib = int(gpu.memory_gib * 1024)
    callers_folder = Path.cwd()
    os.chdir(folder)  # the job's folder is relative, and it must not resume a run of the caller's
    boot(job.task, probed=Probe(gpu.key, gpu.capability, memory_mib, per_node, "emulated" if gpu.rack_scale else None))
    os.chdir(callers_folder)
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
