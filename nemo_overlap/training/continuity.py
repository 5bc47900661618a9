"""Compares a resumed trainer with the run's record, in all that no key describes."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.mcore.access import explicit_arguments, get, has
from nemo_overlap.mcore.configs import as_json
from nemo_overlap.mcore.record import another_model, changes_between, model_of
from nemo_overlap.node.run_record import Record
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.resume import START_ANOTHER
from nemo_overlap.training import data_order
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.starting_point import tokenizer_signature

# The fields that bear on what is learned, and that only an override sets. training/rates.py has Adam's own.
_OF_THE_MODEL = (
    *("hidden_dropout", "attention_dropout", "normalization", "layernorm_epsilon", "qk_layernorm", "window_size"),
    *("position_embedding_type", "rotary_base", "rotary_percent", "seq_len_interpolation_factor", "scale_factor"),
    *("moe_router_topk", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_z_loss_coeff"),
    *("moe_expert_capacity_factor", "moe_router_score_function", "moe_router_pre_softmax", "moe_input_jitter_eps"),
    *("moe_router_topk_scaling_factor", "moe_router_bias_update_rate", "calculate_per_token_loss"),
    *("activation_func", "layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "softmax_scale"),
    *("rotary_interleaved", "old_context_len", "low_freq_factor", "high_freq_factor"),
)
_OF_FP8 = ("fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo", "first_last_layers_bf16")
_OF_THE_OPTIMIZER = ("optimizer", "clip_grad")
_OF_THE_DATA = ("split", "eod_mask_loss", "reset_position_ids", "reset_attention_mask")


def describe_trainer(job: Job, configs: NemoConfigs) -> Record:
    """Returns the record's `model`, `fields` and `data_order`."""
    model = model_of(job, get(configs.config, "vocab_size"))
    tokenizer = get(configs.data, "tokenizer")
    if not job.synthetic_data and has(tokenizer, "vocab_size"):
        model["tokenizer"] = tokenizer_signature(tokenizer)
    pieces = (
        ("model.config", configs.config, _OF_THE_MODEL),
        ("model.config", configs.config, _OF_FP8 if get(configs.config, "fp8") else ()),
        ("optim.config", configs.optimizer, _OF_THE_OPTIMIZER),
        ("data", configs.data, _OF_THE_DATA),
    )
    fields = {
        f"{path}.{name}": _by_name(get(piece, name))
        for path, piece, names in pieces
        for name in names
        if has(piece, name)
    }
    return {"model": model, "fields": fields, data_order.RECORD_KEY: data_order.describe_order(configs.data)}


def _by_name(value: Any) -> Any:
    """A function's text has its address, which differs from job to job."""
    return get(value, "__name__", type(value).__name__) if callable(value) else as_json(value)


def blend_of(configs: NemoConfigs) -> Any:
    paths = explicit_arguments(configs.data).get("paths")
    return {split: as_json(each) for split, each in paths.items()} if isinstance(paths, dict) else as_json(paths)


def continuity_findings(record: Record, job: Job, configs: NemoConfigs, data_path: str | None) -> Iterator[Finding]:
    now = describe_trainer(job, configs)
    reshaped = changes_between(record.get("model", {}), now["model"])
    if reshaped.pop("tokenizer", None):
        message = "The tokenizer is not the one that the run has trained with: it splits text differently."
        yield error("another-run", f"{message} Restore its files. {START_ANOTHER}")
    yield from another_model(reshaped)
    for name, (old, new) in changes_between(record.get("fields", {}), now["fields"]).items():
        message = f"The run had {name}={old}, and continues with {new}."
        yield warning("mathematics-changed", f"{message} An override holds only for the job that has it.")
    yield from data_order.order_findings(configs.data, record)
    before = record["mathematics"]
    same_name = data_path == before.get(RunOptions.data_path.name)  # or that change is reported already
    if same_name and before.get("blend") and before["blend"] != blend_of(configs):
        message = f"The run had the data {before['blend']!s:.300}, and continues with {blend_of(configs)!s:.300}."
        yield warning("mathematics-changed", message)
