"""A checkpoint to a folder that transformers loads."""

from pathlib import Path
from typing import Any

import torch
from nemo.lightning import io
from torch.distributed.checkpoint import CheckpointException
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import no_init_weights

from nemo_overlap.plan.findings import JobError, error


def export_weights(checkpoint: Path, folder: Path) -> None:
    """NeMo's exporter moves the weights, and we add to its config the fields that it drops."""
    context = io.load_context(checkpoint, subpath="model")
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
    try:
        model, _ = exporter.nemo_load(str(checkpoint))
    except (Exception, CheckpointException) as problem:  # torch's, Megatron's and pickle's have no common class
        cause = str(problem).strip().rpartition("\n")[2].rstrip(".")
        message = f"The weights of {checkpoint} cannot be read: {cause:.300}."
        raise JobError(error("bad-file", f"{message} Copy the whole folder again, or export another step.")) from None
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
