"""The callback that shortens a preflight's steps, ends it after two, and notes what the rank does."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import Callback
from megatron.core import parallel_state
from megatron.core.transformer.transformer_block import TransformerBlock

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.memory import USAGE
from nemo_overlap.emulator.native import userbuffers
from nemo_overlap.plan.estimate.memory import GIB
from nemo_overlap.plan.findings import Finding
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.preflighting import levers
from nemo_overlap.preflighting.changes import STEPS, fewest_micro_batches, micro_batches_for_peak
from nemo_overlap.preflighting.result import Collectives, RankTrace
from nemo_overlap.preflighting.updates import WeightUpdates
from nemo_overlap.training.callback import CommOverlapCallback

# By how the description of a process group begins: Megatron's, ours, and the userbuffers'.
_KINDS = {
    "tp": ("TENSOR_MODEL_PARALLEL", "EXPERT_TENSOR_PARALLEL", userbuffers.GROUP),
    "pp": ("PIPELINE_MODEL_PARALLEL",),
    "cp": ("CONTEXT_PARALLEL", "HIERARCHICAL_CONTEXT_PARALLEL", "cp_"),
    "dp": ("DATA_PARALLEL", "INTRA_PARTIAL_", "EXPERT_DATA_PARALLEL", "HIERARCHICAL_EXPERT_DATA_PARALLEL"),
    "ep": ("EXPERT_MODEL_PARALLEL", "EXPERT_TENSOR_AND_MODEL_PARALLEL"),
}


class Observer(Callback):
    """Shortens a rank's steps, and notes what it does in them.

    `report` ends the process, with the exception that it is given or else with the trace.
    """

    def __init__(self, plan: Plan, steps: bool, report: Callable[[BaseException | None], None]) -> None:
        self._plan, self._steps, self._report = plan, steps, report
        self._trace = RankTrace(rank=0, stage=0)
        self._updates: WeightUpdates | None = None
        self._callbacks: list[Any] = []
        self._watch = levers.Watch()

    def trace(self) -> RankTrace:
        trace = replace(self._trace, peak_memory_gib=USAGE.peak / GIB)
        if self._updates:
            stale = self._updates.stale()
            trace = replace(trace, stale_weights=stale, weights_updated=self._updates.stepped and not stale)
        return trace

    def findings(self) -> list[Finding]:
        """Returns what the trainer's own plan warns of, with the real configs before it."""
        plans = [each.plan for each in self._callbacks if isinstance(each, CommOverlapCallback) and each.plan]
        known = {finding.code for finding in self._plan.findings}
        return [f for plan in plans for f in plan.findings if f.level == "warning" and f.code not in known]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        chunks = list(trainer.strategy.megatron_parallel)
        self._callbacks = trainer.callbacks
        self._trace.rank = trainer.global_rank
        self._trace.stage = parallel_state.get_pipeline_model_parallel_rank()
        self._trace.layers = _count_layers(chunks)
        buffers = [buffer for chunk in chunks for buffer in _gradient_buffers(chunk)]
        self._trace.gradient_elements = max(map(_elements_to_overlap, buffers), default=None)
        self._shorten_steps(trainer)
        self._watch.install()
        self._trace.recomputed = levers.recomputed_modules(chunks)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._steps:
            self._report(None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.val_check_batch = STEPS  # also where Lightning had to see another interval

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if not self._steps:
            self._report(None)
        if self._updates is None:
            self._updates = WeightUpdates(list(trainer.strategy.megatron_parallel))
        collectives.LOG.clear()
        self._watch.start()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        collectives.settle()
        self._trace.collectives = _by_kind(collectives.LOG)
        self._watch.write_to(self._trace)
        if self._plan.layout.cuda_graphs and trainer.global_step == 1 and self._updates:
            # A replay allocates nothing, so the first step stands for all. It ran before Adam had any state.
            USAGE.peak = max(USAGE.peak, self._updates.peak_without_state + self._updates.new_state_bytes)
        trainer.should_stop = trainer.global_step >= STEPS

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._trace.validated = not trainer.sanity_checking

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._trace.saved = True

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._report(exception)  # Lightning's teardown could fail too, and hide it

    def _shorten_steps(self, trainer: Any) -> None:
        sampler, plan = trainer.strategy.data_sampler, self._plan
        full_length = sampler.on_megatron_step_start
        for_peak = micro_batches_for_peak(plan, self._trace.stage)
        # Graphs are captured in the order of the first step, which every later one must repeat.
        otherwise = for_peak if plan.layout.cuda_graphs else fewest_micro_batches(plan)
        # NeMo has turned these two into counts of micro-batches.
        if trainer.limit_val_batches:
            trainer.limit_val_batches = otherwise
        if trainer.num_sanity_val_steps:
            trainer.num_sanity_val_steps = otherwise

        def shortened(step: Any) -> Any:
            count = for_peak if trainer.training and trainer.global_step > 0 else otherwise
            if trainer.training:
                self._trace.micro_batches = count
            return replace(full_length(step), num_microbatches=count)

        sampler.on_megatron_step_start = shortened


def _count_layers(chunks: list[Any]) -> int | None:
    blocks = [module for chunk in chunks for module in chunk.modules() if isinstance(module, TransformerBlock)]
    return sum(len(block.layers) for block in blocks) if len(blocks) == len(chunks) else None


def _gradient_buffers(chunk: Any) -> list[Any]:
    """Returns the gradient buffers of Megatron's DDP. FSDP has none."""
    wrapper = vars(chunk.module)
    return [*wrapper["buffers"], *wrapper["expert_parallel_buffers"]] if "bucket_groups" in wrapper else []


def _elements_to_overlap(buffer: Any) -> int:
    """Leaves out the largest weight, since a bucket never ends inside one, and a buffer that no other rank shares."""
    if buffer.data_parallel_group.size() == 1:
        return 0
    return int(buffer.numel - max(weight.numel() for weight in buffer.params))


def _kind_of(call: collectives.Call) -> str:
    # At PP 2, Megatron sends one direction through the group of all ranks.
    otherwise = "pp" if call.operation in ("send", "receive") else "other"
    return next((kind for kind, beginnings in _KINDS.items() if call.group.startswith(beginnings)), otherwise)


def _by_kind(calls: list[collectives.Call]) -> list[Collectives]:
    sizes = defaultdict(list)
    for call in calls:
        operation = f"userbuffer_{call.operation}" if call.group == userbuffers.GROUP else call.operation
        sizes[_kind_of(call), operation, call.overlapped].append(call.size)
    found = [Collectives(kind, op, len(each), sum(each), overlapped) for (kind, op, overlapped), each in sizes.items()]
    return sorted(found, key=lambda each: ([*_KINDS, "other"].index(each.kind), -each.bytes))
