"""Writes a plan's layout into one of our recipes, which stays an ordinary NeMo recipe."""

from collections.abc import Iterator
from typing import Any

from fiddle import history
from nemo.collections import llm

from nemo_overlap.graph.parts import callbacks_of, record_of, require_parts
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.resume import save_lead_s
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.fields import STRATEGY_FIELDS, Parts, get, has, is_a, passed
from nemo_overlap.training.requeue import SaveBeforeStop

OURS = history.Location("nemo_overlap", 0, None)

# The fields that a key pins, as (piece of Parts, argument).
FIELDS_OF = {
    **{key: (("strategy", name),) for key, name in STRATEGY_FIELDS.items()},
    "num_nodes": (("trainer", "num_nodes"),),
    "num_gpus_per_node": (("trainer", "devices"),),
    "global_batch_size": (("data", "global_batch_size"),),
    "micro_batch_size": (("data", "micro_batch_size"),),
    "fsdp": (("strategy", "fsdp"), ("ddp", "use_megatron_fsdp")),
    "recompute": (("config", "recompute_granularity"),),
    "recompute_layers": (("config", "recompute_num_layers"),),
    "offload_layers": (("config", "cpu_offloading"), ("config", "cpu_offloading_num_layers")),
    "cuda_graphs": (("config", "cuda_graph_impl"), ("config", "enable_cuda_graph")),
    "buffer_registration": (("ddp", "nccl_ub"),),
    "keep_fp8_transpose_cache": (("ddp", "keep_fp8_transpose_cache"),),
}


def writing_as_ours() -> Any:
    """Inside this context, Fiddle's history shows a value as ours and not the user's."""
    return history.custom_location(lambda: OURS)


def apply_plan(recipe: Any, plan: Plan) -> None:
    parts, record = require_parts(recipe), record_of(recipe) or {}
    with writing_as_ours():
        for node, name, value in _values(plan, parts, get(parts.trainer, "max_steps")):
            # Megatron takes VP 1 for an interleaved schedule, which nobody means by it.
            yours = f"{piece_name(parts, node)}.{name}" in record.get("yours", ()) and name != STRATEGY_FIELDS["vp"]
            if yours or not has(node, name):
                continue
            if value is not None or name == STRATEGY_FIELDS["vp"]:
                setattr(node, name, value)
            elif name in passed(node):
                delattr(node, name)


def keep_settings(recipe: Any, settings: dict[str, Any]) -> None:
    """Hands the callback what the user set on other configs: once built, those cannot tell a choice from a default."""
    for callback in callbacks_of(recipe, CommOverlapCallback):
        for name, value in settings.items():
            if has(callback, name) and get(callback, name) is None:
                setattr(callback, name, value)


def piece_name(parts: Parts, node: Any) -> str:
    return next((name for name, piece in vars(parts).items() if piece is node), "")


def _values(plan: Plan, parts: Parts, max_steps: int) -> Iterator[tuple[Any, str, Any]]:
    """None removes an argument, so that a plan also undoes the one before it."""
    job, layout, config = plan.job, plan.layout, parts.config
    sizes = {key: getattr(layout, key) for key in STRATEGY_FIELDS}
    sizes |= {"vp": layout.vp if layout.vp > 1 else None, "etp": layout.etp if job.model.experts else None}
    for key, name in STRATEGY_FIELDS.items():
        yield parts.strategy, name, sizes[key]
    yield parts.strategy, "fsdp", "megatron" if layout.fsdp else None
    yield parts.trainer, "num_nodes", job.num_nodes
    yield parts.trainer, "devices", job.gpus_per_node
    if "save_lead_s" not in job.pinned:  # the more nodes, the faster they write
        yield from (
            (saver, "lead_s", save_lead_s(job)) for saver in parts.trainer.callbacks if is_a(saver, SaveBeforeStop)
        )
    yield parts.data, "global_batch_size", job.global_batch_size
    yield parts.data, "micro_batch_size", layout.micro_batch_size
    if is_a(parts.data, llm.MockDataModule) and max_steps > 0:
        yield parts.data, "num_train_samples", max_steps * job.global_batch_size
    yield config, "seq_length", job.seq_length
    yield config, "recompute_granularity", None if layout.recompute == "none" else layout.recompute
    yield config, "recompute_method", "block" if layout.recompute_layers else None
    yield config, "recompute_num_layers", layout.recompute_layers or None
    yield config, "cpu_offloading", layout.offload_layers > 0 or None
    yield config, "cpu_offloading_num_layers", layout.offload_layers or None
    # Not enable_cuda_graph: with that, the config fails when NeMo validates it a second time.
    yield config, "cuda_graph_impl", "local" if layout.cuda_graphs else None
    yield parts.ddp, "nccl_ub", layout.buffer_registration or None
    yield parts.ddp, "keep_fp8_transpose_cache", layout.keep_fp8_transpose_cache or None
    for name, value in plan.companions.items():
        yield parts.owner_of(name), name, value
