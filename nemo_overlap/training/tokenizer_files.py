"""Keeps a model's weights out of checkpoints. NeMo copies a tokenizer's whole folder into each one."""

import atexit
import shutil
import tempfile
from pathlib import Path

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


def has_weights(tokenizer: str) -> bool:
    folder = Path(tokenizer)
    return folder.is_dir() and any(path.suffix in _WEIGHTS for path in folder.iterdir())


def without_weights(folder: str) -> str:
    """Returns a copy of the folder's other files, which lasts as long as the process. Saved jobs name this."""
    scratch = tempfile.mkdtemp(prefix="nemo-overlap-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (copy := Path(scratch, "tokenizer")).mkdir()
    for path in Path(folder).iterdir():
        if path.is_file() and path.suffix not in _WEIGHTS:
            shutil.copyfile(path, copy / path.name)
    return str(copy)
