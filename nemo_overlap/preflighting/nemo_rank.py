"""How a rank of a preflight trains a NeMo recipe."""

import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import fiddle as fdl
import nemo_run as run
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.preflighting import changes
from nemo_overlap.preflighting.no_tensors import write_no_tensors
from nemo_overlap.preflighting.observer import Observer
from nemo_overlap.preflighting.order import Submitted
from nemo_overlap.preflighting.result import LIMIT
from nemo_overlap.preflighting.tracing import Tracing
from nemo_overlap.training import ranks


class NemoRank:
    def __init__(self, job: Submitted) -> None:
        self._job = job
        self._observer: Observer | None = None
        self._unchecked: list[Finding] = []

    def findings(self) -> list[Finding]:
        return [*(self._observer.findings() if self._observer else ()), *self._unchecked]

    def train(
        self, steps: bool, tracing: Tracing, folder: Path, report: Callable[[BaseException | None], None]
    ) -> None:
        self._observer = Observer(self._job.plan, steps, tracing, report)
        graph = fdl.cast(run.Partial, ZlibJSONSerializer().deserialize(self._job.recipe))
        self._unchecked += [warning(LIMIT, message) for message in changes.unchecked(graph)]
        os.chdir(tempfile.mkdtemp(dir=folder))
        changes.edit_recipe(graph, self._job.plan)
        write_no_tensors()
        ranks.rendezvous = lambda timeout_s: None  # type: ignore[assignment]  # there is no other rank to meet
        gc.freeze = gc.unfreeze = lambda: None  # after each graph, Megatron would thaw and scan all the libraries
        train = fdl.build(graph)
        train.keywords["trainer"].callbacks.insert(0, self._observer)
        train()
