"""Transformer Engine's quantised copies of a layer's weights."""

from typing import Any


def forget_quantised_weights(chunks: Any) -> None:
    """Drops the copies, which the next forward pass makes again.

    One that was made without gradients lacks the form that a backward pass reads, and in NVFP4 it never gets it.
    """
    for module in chunks.modules():
        vars(module).get("_fp8_workspaces", {}).clear()
