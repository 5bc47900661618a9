"""Checks the checkpoint that a run continues from."""

from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Callback
from nemo.lightning import io
from nemo.lightning.base import NEMO_MODELS_CACHE

from nemo_overlap.mcore.access import get
from nemo_overlap.plan.findings import JobError, error

_PROBE_TEXT = "The same text must give the same tokens: 12 345.6, café, 你好\n\tend"
_SHAPE = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")


class StartingPoint(Callback):
    """Refuses a checkpoint of another shape or tokenizer, and keeps its context length.

    NeMo would swap in the data's tokenizer, load embeddings of another shape, and forget the context length.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        folder = Path(self._path.replace("nemo://", f"{NEMO_MODELS_CACHE}/", 1))
        if trainer.ckpt_path:  # the run has a checkpoint of its own by now, and the imported one may be gone
            own = Path(trainer.ckpt_path)
            folder = own.parent if own.name == "weights" else own
        if not (folder / "context" / "io.json").is_file():
            raise _refuse(
                f"{folder} has no context/io.json. Give the folder that `nemo-overlap import` or a run wrote."
            )
        source, config = io.load_context(folder, subpath="model"), pl_module.config

        if different := [name for name in _SHAPE if get(source.config, name) != get(config, name)]:
            sizes = ", ".join(f"{name} {get(source.config, name)}, not {get(config, name)}" for name in different)
            raise _refuse(f"{folder} is another model: it has {sizes}. Use the recipe of that model.")
        theirs, ours = get(source, "tokenizer"), trainer.datamodule.tokenizer
        if theirs is None:
            raise _refuse(f"{folder} names no tokenizer to compare the data's with. Import it again, with its own.")
        if tokenizer_signature(theirs) != tokenizer_signature(ours):
            raise _refuse(
                f"{folder} has a tokenizer of {theirs.vocab_size} tokens, which is not the data's ({ours.vocab_size} "
                "tokens). Set tokenizer to the checkpoint's, and tokenise the data with it."
            )
        # Export states this as the model's longest context, which training on shorter samples must not shrink.
        config.seq_length = pl_module.__io__.config.seq_length = max(config.seq_length, source.config.seq_length)


def tokenizer_signature(tokenizer: Any) -> list[int]:
    """Returns its size, and the tokens of a sample text."""
    tokens = tokenizer.text_to_ids(_PROBE_TEXT) if hasattr(tokenizer, "text_to_ids") else ()
    return [tokenizer.vocab_size, *map(int, tokens)]


def _refuse(message: str) -> JobError:
    return JobError(error("bad-starting-point", f"restore_from: {message}"))
