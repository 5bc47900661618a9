"""Watches Megatron for signs that the levers for speed are really pulled."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.common.model_chunk_schedule_plan import TransformerModelChunkSchedulePlan
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from nemo_overlap.emulator import collectives
from nemo_overlap.emulator.device import DEVICE
from nemo_overlap.preflighting.result import RankTrace

# By the attribute in which a module notes that it is recomputed.
_RECOMPUTED = {
    "checkpoint_core_attention": "core_attn",
    "activation_recompute": "moe_act",
    "recompute_input_layernorm": "layernorm",
    "recompute_pre_mlp_layernorm": "layernorm",
    "recompute_up_proj": "mla_up_proj",
    "recompute_mlp": "mlp",
    "moe_layer_recompute": "moe",
    "shared_experts_recompute": "shared_experts",
}


# By how the name of Transformer Engine's class begins. Delayed and current scaling share one.
_FORMATS = {"Float8Tensor": "fp8", "Float8Blockwise": "fp8_block", "MXFP8": "mxfp8", "NVFP4": "nvfp4"}
_EXPERT_KERNELS = {
    "te_general_grouped_gemm": "moe_grouped_gemm",
    "_permute_kernel": "moe_permute_fusion",
    "fused_topk_with_score_function_fwd": "moe_router_fusion",
}


class Watch:
    """Counts calls within a step. It patches Megatron for good, since a preflight's process is not used again."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def install(self) -> None:
        plans = TransformerModelChunkSchedulePlan
        drain, run, exchange = schedules.drain_embedding_wgrad_compute, plans.run, P2PCommunicator._communicate

        def watched_drain(*args: Any, **kwargs: Any) -> Any:
            self._seen["drains"] += 1
            return drain(*args, **kwargs)

        def watched_run(forward: Any, backward: Any, **kwargs: Any) -> Any:
            self._seen["paired"] += bool(forward and backward)
            return run(forward, backward, **kwargs)

        def watched_exchange(*args: Any, wait_on_reqs: bool = True, **kwargs: Any) -> Any:
            self._seen["blocking"] += wait_on_reqs
            return exchange(*args, wait_on_reqs=wait_on_reqs, **kwargs)

        schedules.drain_embedding_wgrad_compute = watched_drain
        plans.run = staticmethod(watched_run)
        P2PCommunicator._communicate = watched_exchange

    def start(self) -> None:
        self._seen.clear()

    def write_to(self, trace: RankTrace) -> None:
        trace.deferred = bool(self._seen["drains"])
        trace.paired_passes, trace.blocking_exchanges = self._seen["paired"], self._seen["blocking"]
        kinds = DEVICE.operand_kinds
        trace.formats = [name for start, name in _FORMATS.items() if any(kind.startswith(start) for kind in kinds)]
        trace.expert_kernels = [name for call, name in _EXPERT_KERNELS.items() if call in DEVICE.native_calls]
        trace.optimizer_instances = _reducing_instances()


def recomputed_modules(chunks: list[Any]) -> list[str]:
    def found() -> Iterator[str]:
        for module in (module for chunk in chunks for module in chunk.modules()):
            yield from (name for flag, name in _RECOMPUTED.items() if vars(module).get(flag))

    return sorted(set(found()))


def _reducing_instances() -> int:
    """Counts the optimizer's instances, if this step has reduced anything between them."""
    between = parallel_state._INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP
    return int(between.size()) if between and any(call.group == between.group_desc for call in collectives.LOG) else 1
