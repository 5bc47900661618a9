"""Reads a job off NeMo's configs. A Fiddle config has the built object's attributes, so one reader serves both."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

import fiddle as fdl
from nemo.collections import llm

from nemo_overlap.plan.job import Job, Knobs, Model
from nemo_overlap.plan.keys import parse_keys

# The GPT-2 vocabulary, padded: what NeMo's data modules use when they are given no tokenizer.
_DEFAULT_VOCAB = 50304

STRATEGY_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "embedding_as_layer": "account_for_embedding_in_pipeline_split",
    "loss_as_layer": "account_for_loss_in_pipeline_split",
}
MODEL_SETTINGS = (
    *("tp_comm_overlap", "tp_comm_overlap_cfg", "tp_comm_bootstrap_backend", "overlap_p2p_comm", "batch_p2p_comm"),
    *("defer_embedding_wgrad_compute", "wgrad_deferral_limit"),
)
DDP_SETTINGS = ("overlap_grad_reduce", "overlap_param_gather", "align_param_gather", "bucket_size")
OPTIMIZER_SETTINGS = ("overlap_param_gather", "overlap_param_gather_with_optimizer_step")


def get(owner: Any, name: str, default: Any = None) -> Any:
    try:
        value = getattr(owner, name) if has(owner, name) else None
    except (AttributeError, ValueError):  # Fiddle: an argument without a default, or with a default_factory
        value = None
    return default if value is None else value


def has(owner: Any, name: str) -> bool:
    if isinstance(owner, fdl.Buildable):
        return name in owner.__signature_info__.parameters
    return hasattr(owner, name)


def passed(config: Any) -> Mapping[str, Any]:
    """The arguments that were given, as far as is known: NeMo records them for its own configs, as `__io__`."""
    record = config if isinstance(config, fdl.Buildable) else get(config, "__io__")
    return record.__arguments__ if isinstance(record, fdl.Buildable) else {}


def class_of(node: Any) -> Any:
    """The class of an object, or what a Fiddle config would call."""
    return fdl.get_callable(node) if isinstance(node, fdl.Buildable) else type(node)


def is_a(node: Any, *classes: type) -> bool:
    return isinstance(kind := class_of(node), type) and issubclass(kind, classes)


@dataclass(frozen=True)
class Parts:
    """The pieces of a NeMo job, all live or all Fiddle configs. A piece that the job lacks is None."""

    config: Any  # the model's
    data: Any
    trainer: Any
    strategy: Any
    ddp: Any
    optimizer: Any  # its OptimizerConfig
    precision: Any  # the mixed-precision plugin's settings

    def owner_of(self, knob: str) -> Any:
        """The piece whose value counts: NeMo copies the precision and the parallelism over the other configs."""
        pieces = (self.precision, self.strategy, self.optimizer, self.ddp, self.config, self.data, self.trainer)
        return next((piece for piece in pieces if has(piece, knob)), None)


def read_job(parts: Parts, num_nodes: int, gpus_per_node: int, adapters: bool) -> Job:
    sampler = get(parts.strategy, "data_sampler") or get(parts.data, "data_sampler")
    model_seq_length = get(parts.config, "seq_length")
    seq_length = get(sampler, "seq_len") or get(parts.data, "seq_length") or model_seq_length
    knobs = {knob.name: _plain(get(parts.owner_of(knob.name), knob.name)) for knob in fields(Knobs)}
    if isinstance(parts.config, fdl.Buildable):  # its default says whether the login node has Apex
        knobs["gradient_accumulation_fusion"] = passed(parts.config).get("gradient_accumulation_fusion")
    knobs["use_distributed_optimizer"] = get(parts.optimizer, "use_distributed_optimizer", parts.optimizer is None)
    if not isinstance(parts.trainer, fdl.Buildable):
        knobs["enable_checkpointing"] = bool(parts.trainer.checkpoint_callbacks)
    else:  # Lightning takes None for True
        knobs["enable_checkpointing"] = get(parts.trainer, "enable_checkpointing", True)
    micro_batches = read_micro_batch_size(parts) * num_nodes * gpus_per_node
    return Job(
        model=_read_model(parts),
        num_nodes=num_nodes,
        gpus_per_node=gpus_per_node,
        global_batch_size=get(sampler, "global_batch_size") or get(parts.data, "global_batch_size", micro_batches),
        seq_length=seq_length,
        model_seq_length=model_seq_length,
        precision=_read_precision(parts),
        grad_reduce_in_fp32=get(parts.owner_of("grad_reduce_in_fp32"), "grad_reduce_in_fp32", False),
        adapters=adapters,
        synthetic_data=is_a(parts.data, llm.MockDataModule),
        ragged_batches=is_a(parts.data, llm.FineTuningDataModule)
        and not _option(get(parts.data, "dataset_kwargs"), "pad_to_max_length"),
        te_layers="local" not in get(get(parts.config, "transformer_layer_spec"), "__name__", ""),
        knobs=Knobs(**knobs),
    )


def read_micro_batch_size(parts: Parts) -> int:
    sampler = get(parts.strategy, "data_sampler") or get(parts.data, "data_sampler")
    size: int = get(sampler, "micro_batch_size") or get(parts.data, "micro_batch_size", 1)
    return size


def read_layout(parts: Parts) -> dict[str, Any]:
    """Every field of Layout, as the configs have it."""
    config, strategy = parts.config, parts.strategy
    layout = {key: getattr(strategy, name, None) for key, name in STRATEGY_FIELDS.items()}
    recompute = get(config, "recompute_granularity", "none")
    recompute_layers = get(config, "recompute_num_layers", 0) if recompute == "full" else 0
    if recompute_layers and get(config, "recompute_method") == "uniform":  # there the number is a unit, not a limit
        recompute_layers = config.num_layers
    return layout | {
        "vp": 1 if layout["vp"] is None else layout["vp"],
        "etp": layout["etp"] or layout["tp"],
        "micro_batch_size": read_micro_batch_size(parts),
        "fsdp": bool(get(strategy, "fsdp") or get(strategy, "_fsdp") or get(parts.ddp, "use_megatron_fsdp")),
        "recompute": recompute,
        "recompute_layers": recompute_layers,
        "offload_layers": get(config, "cpu_offloading_num_layers", 0) if get(config, "cpu_offloading") else 0,
        "cuda_graphs": get(config, "cuda_graph_impl", "none") != "none" or get(config, "enable_cuda_graph", False),
        "buffer_registration": get(parts.ddp, "nccl_ub", False),
        "keep_fp8_transpose_cache": get(parts.ddp, "keep_fp8_transpose_cache", False),
    }


def read_settings(parts: Parts) -> dict[str, Any]:
    """The overlap settings that somebody wrote on the configs themselves."""
    values: dict[str, Any] = {}
    for config, names in (
        (parts.config, MODEL_SETTINGS),
        (parts.optimizer, OPTIMIZER_SETTINGS),
        (parts.ddp, DDP_SETTINGS),
    ):
        defaults = (
            {field.name: field.default for field in fields(class_of(config))} if is_dataclass(class_of(config)) else {}
        )
        given = passed(config)
        values |= {n: get(config, n) for n in names if n in defaults and (n in given or get(config, n) != defaults[n])}
    if get(parts.optimizer, "use_distributed_optimizer"):
        # Every stock recipe turns these on whatever its layout, and so does the rule wherever they can work.
        values = {k: v for k, v in values.items() if not (v and k in ("overlap_grad_reduce", "overlap_param_gather"))}
    return parse_keys(values | {"tp_comm_overlap_cfg": built(values.get("tp_comm_overlap_cfg"))})


def built(value: Any) -> Any:
    return fdl.build(value) if isinstance(value, fdl.Buildable) else value


def _read_model(parts: Parts) -> Model:
    config = parts.config
    hidden, heads, experts = config.hidden_size, config.num_attention_heads, get(config, "num_moe_experts", 0)
    unusual = ("multi_latent_attention", "is_hybrid_model", "moe_shared_expert_intermediate_size", "mtp_num_layers")
    return Model(
        layers=config.num_layers,
        hidden=hidden,
        heads=heads,
        kv_heads=get(config, "num_query_groups", heads),
        ffn=(experts and get(config, "moe_ffn_hidden_size")) or get(config, "ffn_hidden_size", 4 * hidden),
        vocab=get(config, "vocab_size") or _padded_default_vocab(parts),
        gated_mlp=get(config, "gated_linear_unit", False),
        experts=experts,
        experts_per_token=get(config, "moe_router_topk", 0) if experts else 0,
        tied_embeddings=get(config, "share_embeddings_and_output_weights", False),
        head_dim=get(config, "kv_channels", hidden // max(heads, 1)),
        plain=is_a(config, llm.GPTConfig)
        and not any(get(config, name) for name in (*unusual, "pipeline_model_parallel_layout"))
        and get(config, "moe_layer_freq", 1) == 1
        and not get(parts.optimizer, "optimizer_cpu_offload"),
    )


def _padded_default_vocab(parts: Parts) -> int:
    tp: int = max(1, get(parts.strategy, "tensor_model_parallel_size", 1))
    return -(-_DEFAULT_VOCAB // tp) * tp


def _read_precision(parts: Parts) -> str:
    source = parts.precision or parts.config
    if get(source, "fp8"):
        return "mxfp8" if _plain(get(source, "fp8_recipe")) == "mxfp8" else "fp8"
    named = str(get(source, "precision", ""))  # the plugin's argument; built objects have the two flags
    if get(source, "bf16") or named.startswith("bf16"):
        return "bf16"
    return "fp16" if get(source, "fp16") or "16" in named else "fp32"


def _option(options: Any, name: str) -> Any:
    return options.get(name) if isinstance(options, Mapping) else get(options, name)


def _plain(value: Any) -> Any:
    """As JSON can hold it: the boot stage has none of NeMo's types."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)
