"""Notes what an emulated rank does in its steps, under either framework."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer.transformer_block import TransformerBlock

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.memory import USAGE
from nemo_overlap.emulator.native import userbuffers
from nemo_overlap.plan.estimate.memory import GIB
from nemo_overlap.preflighting import levers
from nemo_overlap.preflighting.result import Collectives, RankTrace
from nemo_overlap.preflighting.updates import WeightUpdates

# By how the description of a process group begins: Megatron's, ours, and the userbuffers'.
_KINDS = {
    "tp": ("TENSOR_MODEL_PARALLEL", "EXPERT_TENSOR_PARALLEL", userbuffers.GROUP),
    "pp": ("PIPELINE_MODEL_PARALLEL",),
    "cp": ("CONTEXT_PARALLEL", "HIERARCHICAL_CONTEXT_PARALLEL", "cp_"),
    "dp": ("DATA_PARALLEL", "INTRA_PARTIAL_", "EXPERT_DATA_PARALLEL", "HIERARCHICAL_EXPERT_DATA_PARALLEL"),
    "ep": ("EXPERT_MODEL_PARALLEL", "EXPERT_TENSOR_AND_MODEL_PARALLEL"),
}


class Tracing:
    def __init__(self) -> None:
        self.so_far = RankTrace(rank=0, stage=0)
        self._updates: WeightUpdates | None = None
        self._watch = levers.Watch()

    def trace(self) -> RankTrace:
        trace = replace(self.so_far, peak_memory_gib=USAGE.peak / GIB)
        if self._updates:
            stale = self._updates.stale()
            trace = replace(trace, stale_weights=stale, weights_updated=self._updates.stepped and not stale)
        return trace

    def note_model(self, rank: int, chunks: list[Any]) -> None:
        """Takes each chunk inside Megatron's wrapper for data parallelism."""
        trace = self.so_far
        trace.rank, trace.stage = rank, parallel_state.get_pipeline_model_parallel_rank()
        trace.layers = _count_layers(chunks)
        buffers = [buffer for chunk in chunks for buffer in _gradient_buffers(chunk)]
        trace.gradient_elements = max(map(_elements_to_overlap, buffers), default=None)
        trace.recomputed = levers.recomputed_modules(chunks)
        self._watch.install()

    def start_step(self, chunks: list[Any]) -> None:
        if self._updates is None:
            self._updates = WeightUpdates(chunks)
        collectives.LOG.clear()
        self._watch.start()

    def end_step(self, is_captured: bool = False) -> None:
        """`is_captured` tells that CUDA graphs will replay this step."""
        collectives.settle()
        self.so_far.collectives = _by_kind(collectives.LOG)
        self._watch.write_to(self.so_far)
        if is_captured and self._updates:
            # A replay allocates nothing, so the first step stands for all. It ran before Adam had any state.
            USAGE.peak = max(USAGE.peak, self._updates.peak_without_state + self._updates.new_state_bytes)


def _count_layers(chunks: list[Any]) -> int | None:
    blocks = [module for chunk in chunks for module in chunk.modules() if isinstance(module, TransformerBlock)]
    return sum(len(block.layers) for block in blocks) if len(blocks) == len(chunks) else None


def _gradient_buffers(chunk: Any) -> list[Any]:
    """Returns the gradient buffers of Megatron's DDP. FSDP has none."""
    wrapper = vars(chunk)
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
