"""The fused rotary position embedding."""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require
from nemo_overlap.emulator.memory import new_like

__all__ = ["fused_rope_backward", "fused_rope_forward"]


def fused_rope_forward(
    x: Any, angles: Any, starts: Any, layout: Any, interleaved: bool, offsets: Any, cp_size: int, cp_rank: int
) -> Any:
    return _rotated(x, angles, layout, usual=starts is None and not interleaved, cp_size=cp_size, direction=1)


def fused_rope_backward(
    gradient: Any, angles: Any, layout: Any, interleaved: bool, offsets: Any, cp_size: int, cp_rank: int
) -> Any:
    return _rotated(gradient, angles, layout, usual=not interleaved, cp_size=cp_size, direction=-1)


def _rotated(x: Any, angles: Any, layout: Any, usual: bool, cp_size: int, direction: int) -> Any:
    require(angles.dim() == 4 and angles.shape[1:3] == (1, 1), f"Rotary angles of the shape {list(angles.shape)}.")
    require(angles.dtype == torch.float32, f"Rotary angles must be fp32, not {angles.dtype}.")
    width = angles.shape[-1]
    require(x.shape[-1] >= width, f"Rotary angles for {width} channels, and heads of {x.shape[-1]}.")
    if layout.name != "NVTE_THD":
        tokens = x.shape[0 if layout.name == "NVTE_SBHD" else 1] * cp_size
        require(tokens <= len(angles), f"Rotary angles for {len(angles)} positions, and {tokens} tokens.")
    out = new_like(x)
    if DEVICE.computes:
        # Under context parallelism Megatron cuts the angles itself, and passes a cp_size of 1.
        if not usual or cp_size > 1 or layout.name != "NVTE_SBHD":
            beyond_the_emulator("the arithmetic of a rotary embedding that is interleaved, offset or packed")
        angles, turning = direction * angles[: len(x)], x[..., :width].float()
        first, second = turning.chunk(2, dim=-1)
        out.copy_(x)
        out[..., :width] = turning * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()
    return out
