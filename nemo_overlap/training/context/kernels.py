"""PyTorch's fused attention on one block. Tensors are [tokens, batch, heads, channels], as in Megatron."""

from typing import Any

import torch

_aten = torch.ops.aten


def forward(query: Any, key: Any, value: Any, causal: bool, scale: float | None) -> tuple[Any, Any, list[Any]]:
    """Returns the output, the log-sum-exp of the scores as [tokens, batch, heads], and a state for `backward`."""
    inputs = map(_heads_first, (query, key, value))
    if query.device.type == "cpu":
        output, log_sum, *state = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale)
    else:
        results = _aten._scaled_dot_product_flash_attention(*inputs, 0.0, causal, scale=scale)
        output, log_sum, state = results[0], results[1], [*results[2:4], *results[6:8]]
    return output.movedim(2, 0), log_sum.movedim(2, 0), state


def backward(
    inputs: tuple[Any, ...],
    output: Any,
    gradient: Any,
    log_sum: Any,
    state: list[Any],
    causal: bool,
    scale: float | None,
) -> list[Any]:
    """Returns this block's share of the gradients of query, key and value.

    `output` and `log_sum` are those of all blocks.
    """
    tensors = (*map(_heads_first, (gradient, *inputs, output)), log_sum.movedim(0, 2).contiguous())
    if output.device.type == "cpu":
        shares = _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)
    else:
        # Offsets of packed sequences, and dropout's random state: unused here, so any block's will do.
        offsets, random, lengths = state[:2], state[2:], (len(inputs[0]), len(inputs[1]))
        shares = _aten._scaled_dot_product_flash_attention_backward(
            *tensors, *offsets, *lengths, 0.0, causal, *random, scale=scale
        )
    return [share.movedim(2, 0) for share in shares]


def _heads_first(tensor: Any) -> Any:
    # The CPU kernel is silently wrong unless the channels are contiguous.
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).movedim(0, 2)
