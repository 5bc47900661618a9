"""Hugging Face weights to a checkpoint that `restore_from` takes."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import AutoTokenizer as HfTokenizer

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.recipe import Recipe


def import_weights(recipe: Recipe, source: str, folder: Path) -> None:
    """NeMo's importer moves the weights, into the recipe's model. Its own reading of a config drops some fields."""
    assert recipe.hf_config, "only hf_model_perf has weights to import"
    weights, hf_tokenizer = _load(source, AutoConfig.for_model(**recipe.hf_config))
    if recipe.model.vocab != recipe.hf_config["vocab_size"]:
        weights.resize_token_embeddings(recipe.model.vocab)  # the new rows are the mean of the others
    config = getattr(llm, recipe.nemo_config)(
        **recipe.model_settings,
        vocab_size=recipe.model.vocab,
        seq_length=recipe.hf_config["max_position_embeddings"],
        params_dtype=weights.dtype,
        bf16=weights.dtype == torch.bfloat16,
        fp16=weights.dtype == torch.float16,
    )
    model_class = getattr(llm, recipe.nemo_model)

    class Importer(type(model_class.importer(f"hf://{source}"))):  # type: ignore[misc]
        config = property(lambda _: config)

    importer = Importer(source)
    with tempfile.TemporaryDirectory() as scratch:
        hf_tokenizer.save_pretrained(files := Path(scratch, "tokenizer"))  # a checkpoint takes a copy of the folder
        model = model_class(config, tokenizer=AutoTokenizer(str(files)))
        trainer = importer.nemo_setup(model)
        _convert(importer, weights, model)
        importer.nemo_save(folder, trainer)


def _load(source: str, config: Any) -> tuple[Any, Any]:
    """Loads by the config that was given and checked, which need not be the config.json beside the weights."""
    try:
        weights, report = AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype="auto", output_loading_info=True
        )
        tokenizer = HfTokenizer.from_pretrained(source, config=config)
    except Exception as problem:  # transformers and safetensors have no common class
        cause = " ".join(str(problem).split()).rstrip(".")
        message = f"transformers cannot load the weights and the tokenizer of {source}: {cause:.300}."
        raise JobError(error("bad-file", f"{message} Give the folder that holds both, or a hub name.")) from None
    for kind, verb in (("missing_keys", "lack"), ("unexpected_keys", "have no place for")):
        if names := report[kind]:  # transformers would draw the missing ones at random
            subject = "The weights" if kind == "missing_keys" else "The layers"
            message = f"{subject} of {source} {verb} {len(names)} tensors, such as {names[0]}."
            raise JobError(error("bad-file", f"{message} Check that the config belongs to these weights."))
    return weights, tokenizer


def _convert(importer: Any, weights: Any, model: Any) -> None:
    """Only Llama's and Qwen 3's importers know tied embeddings. So all fill an output layer, which then goes."""
    tied, output_layer = model.config.share_embeddings_and_output_weights, model.module.output_layer
    if tied:
        weights.config.tie_word_embeddings = False
        output_layer.weight = torch.nn.Parameter(torch.empty_like(model.module.embedding.word_embeddings.weight))
    importer.convert_state(weights, model)
    if tied:
        output_layer.weight = None
