"""A checkpoint to a folder that transformers loads."""

from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from nemo import lightning as nl
from nemo.lightning import io
from torch.distributed.checkpoint import CheckpointException
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import no_init_weights

from nemo_overlap.plan.findings import JobError, error


def export_weights(checkpoint: Path, folder: Path) -> None:
    """NeMo's exporter moves the weights, and we add to its config the fields that it drops."""
    context = io.load_context(checkpoint, subpath="model")
    if context.model_transform is not None:
        message = f"{checkpoint} holds adapters, and not the whole model. Merge them first, with llm.peft.merge_lora."
        raise JobError(error("unsupported-model", message))
    tokenizer: Any = getattr(context.tokenizer, "tokenizer", None)
    if not hasattr(tokenizer, "save_pretrained"):
        message = f"{checkpoint} has no Hugging Face tokenizer, without which NeMo exports nothing."
        raise JobError(error("bad-file", f"{message} Export a run whose key tokenizer named one."))
    try:
        stock = type(context.exporter("hf", checkpoint))
    except ValueError:
        message = f"NeMo has no Hugging Face form for a {type(context).__name__}, which {checkpoint} holds."
        raise JobError(error("unsupported-model", message)) from None

    class Exporter(stock):  # type: ignore[misc, valid-type]
        tokenizer = context.tokenizer  # most would load the trainer for it, and fail on a callback of the user's

    exporter = Exporter(checkpoint)
    model = _load(exporter, checkpoint)
    tied = model.config.share_embeddings_and_output_weights
    if tied:  # most exporters look for an output layer even so
        model.module.output_layer.weight = torch.nn.Parameter(model.module.embedding.word_embeddings.weight.detach())
    config = exporter.config
    config.update(_dropped_fields(model.config, config.model_type))
    config.update({"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id})
    with no_init_weights():
        target = AutoModelForCausalLM.from_config(config, dtype=model.config.params_dtype)
    target = exporter.convert_state(model, target).cpu()
    target.tie_weights()
    target.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _load(exporter: Any, checkpoint: Path) -> Any:
    """Megatron's own layers save no `_extra_state` for norms, so only the weights are required to be there."""
    strategy = nl.MegatronStrategy(ddp="pytorch", setup_optimizers=False, ckpt_load_strictness="log_unexpected")
    try:
        stored = dist_checkpointing.load_tensors_metadata(str(checkpoint / "weights"))
        model, _ = exporter.nemo_load(str(checkpoint), nl.Trainer(devices=1, accelerator="cpu", strategy=strategy))
    except (Exception, CheckpointException) as problem:  # torch's, Megatron's and pickle's have no common class
        cause = str(problem).partition("(1) To resolve")[0].strip().rpartition("\n")[2].rstrip(".")
        raise _unreadable(checkpoint, cause) from None
    metadata = dist_checkpointing.load_content_metadata(str(checkpoint / "weights"))
    apply_factories(needed := model.module.sharded_state_dict(prefix="module.", metadata=metadata))
    weights = {each.key for each in nested_values(needed) if isinstance(each, ShardedTensor)}
    if missing := sorted(weights - stored.keys()):
        raise _unreadable(checkpoint, f"{len(missing)} are missing, such as {missing[0]}")
    return model


def _unreadable(checkpoint: Path, cause: str) -> JobError:
    message = f"The weights of {checkpoint} cannot be read: {cause:.300}."
    return JobError(error("bad-file", f"{message} Copy the whole folder again, or export another step."))


def _dropped_fields(config: Any, model_type: str) -> dict[str, Any]:
    fields = {
        "tie_word_embeddings": config.share_embeddings_and_output_weights,
        "attention_dropout": config.attention_dropout,
    }
    if config.vocab_size:
        fields["vocab_size"] = config.vocab_size
    if config.seq_len_interpolation_factor:
        fields["rope_scaling"] = {"rope_type": "linear", "factor": float(config.seq_len_interpolation_factor)}
    if model_type == "mixtral":
        fields["router_aux_loss_coef"] = config.moe_aux_loss_coeff
        fields["sliding_window"] = config.window_size[0] if config.window_size else None
    if model_type == "qwen3_moe":
        fields["norm_topk_prob"] = not config.moe_router_pre_softmax
    return fields
