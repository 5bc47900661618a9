"""Lets a job through that the rules refuse as a crash, so that the emulator can show whether it does crash."""

from unittest import mock

from nemo_overlap.plan.findings import Finding
from nemo_overlap.preflighting import worker

CRASHES = {
    *("batch-by-dp", "gpus-by-experts", "gpus-by-layout", "micro-batches-by-schedule", "no-layout"),
    *("experts-by-ep", "experts-need-sequence-parallel", "heads-by-tp", "width-by-tp", "fp8-shape"),
    *("cp-attention", "sequence-by-cp", "sequence-by-tp", "layers-by-pipeline", "pipeline-layout"),
    *("offload-conflict", "recompute-fields", "recompute-unit", "optimizer-instances", "precision-aware-conflict"),
    *("broken-model", "full-layer-spec", "shared-expert-scaling"),
}


def _as_a_note(self, level, code, message, _init=Finding.__init__):
    _init(self, "note" if code in CRASHES else level, code, message)


def lenient():
    return mock.patch.object(Finding, "__init__", _as_a_note)


class LenientWorker(worker.Worker):
    def __init__(self):
        first = "; from tests.support.lenient import lenient; lenient().start(); from nemo"
        with mock.patch.object(worker, "_START", worker._START.replace("; from nemo", first)):
            super().__init__()

    def force(self, recipe, gpu):
        # Not at the top: the worker imports this module before it may import Megatron.
        from nemo_overlap.preflighting.submit import (
            submit,
        )

        with lenient():
            return self.run(submit(recipe, gpu, {}))
