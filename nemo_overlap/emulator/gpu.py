"""Turns this process into one with an emulated GPU, for good. `te_import.intercept` must have come first."""

import ctypes
import sys

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import uneven_dtensor
from transformer_engine.pytorch.attention.dot_product_attention.utils import FlashAttentionUtils

from nemo_overlap.emulator import cuda, process_groups, tensors, triton_kernels
from nemo_overlap.emulator.device import DEVICE, Board
from nemo_overlap.emulator.operators import Operators
from nemo_overlap.emulator.patching import replace_names

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_PR_SET_THP_DISABLE = 41


def install(board: Board, computes: bool) -> None:
    """Installs the emulated GPU in this process.

    With `computes`, every value is right and the ranks are real. Without, a model of any size fits.
    """
    DEVICE.board, DEVICE.computes = board, computes
    torch.set_num_threads(1)
    # Where FlashAttention is installed, TE would call its kernels, and we stand in for cuDNN's.
    FlashAttentionUtils.is_installed = FlashAttentionUtils.v3_is_installed = False
    if not computes:
        _leave_pages_untouched()
        replace_names(uneven_dtensor, {"validate_uneven_dtensor": lambda tensor: None})  # it asks the other ranks
    tensors.install()
    cuda.install()
    process_groups.install()
    triton_kernels.install()
    Operators().__enter__()


def _leave_pages_untouched() -> None:
    torch.utils.deterministic.fill_uninitialized_memory = False
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        # Large blocks come from the heap and stay there: a mapping for each would be slow.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or a block's header alone would take 2 MiB
