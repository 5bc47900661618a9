"""The three Triton kernels of Transformer Engine's cross-entropy. Each rank has a slice of the vocabulary.

The names in capitals are those by which Transformer Engine passes the arguments.
"""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require

__all__ = ["cross_entropy_kernel", "element_mul_kernel", "online_softmax_kernel"]


def online_softmax_kernel(X_ptr: Any, Y_ptr: Any, m_d_X_y_ptr: Any, rank: int, n_cols: int, **launch: Any) -> None:
    """Writes three numbers for each token: its largest logit, its sum of exponentials, and its label's logit."""
    require(X_ptr.numel() == Y_ptr.numel() * n_cols, f"Logits {list(X_ptr.shape)} for labels {list(Y_ptr.shape)}.")
    if DEVICE.computes:
        logits = X_ptr.reshape(-1, n_cols).float()
        largest = logits.amax(-1)
        exponentials = (logits - largest[:, None]).exp().sum(-1)
        of_label = logits.masked_fill(~_is_label(Y_ptr, rank, n_cols), -torch.inf).amax(-1)
        m_d_X_y_ptr.copy_(torch.stack((largest, exponentials, of_label), dim=1).flatten())


def cross_entropy_kernel(
    X_ptr: Any,
    Y_ptr: Any,
    loss_ptr: Any,
    m_d_X_y_ptr: Any,
    rank: int,
    world_size: int,
    ignore_idx: int,
    n_cols: int,
    reduce_loss: bool,
    label_smoothing: float,
    **launch: Any,
) -> None:
    """Writes the losses, and overwrites the logits with their gradient."""
    require(m_d_X_y_ptr.numel() == 3 * world_size * loss_ptr.numel(), "The loss lacks some ranks' softmax sums.")
    if not DEVICE.computes:
        return
    if reduce_loss or label_smoothing:
        beyond_the_emulator("the arithmetic of a fused cross-entropy that smooths or reduces")
    largest, exponentials, of_label = m_d_X_y_ptr.view(world_size, -1, 3).unbind(-1)
    log_sum = (largest + exponentials.log()).logsumexp(0)
    counted = Y_ptr.flatten() != ignore_idx
    loss_ptr.copy_(torch.where(counted, log_sum - of_label.amax(0), 0))
    gradient = (X_ptr.reshape(-1, n_cols).float() - log_sum[:, None]).exp() - _is_label(Y_ptr, rank, n_cols).float()
    X_ptr.copy_((gradient * counted[:, None]).view(X_ptr.shape))


def element_mul_kernel(gradient: Any, stride: int, upstream: Any, upstream_stride: int, n_cols: int, **_: Any) -> None:
    tokens = gradient.numel() // n_cols
    require(upstream.numel() in (1, tokens), f"{upstream.numel()} upstream gradients for {tokens} losses.")
    if DEVICE.computes:
        # The kernel walks the memory and ignores the strides, as the real one does.
        factors = upstream.as_strided([tokens], [upstream_stride])
        gradient.mul_(factors.reshape(*gradient.shape[:-1], 1))


def _is_label(labels: Any, rank: int, n_cols: int) -> Any:
    return labels.reshape(-1, 1) == torch.arange(rank * n_cols, (rank + 1) * n_cols)
