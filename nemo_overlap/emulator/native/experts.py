"""The kernels that pad and permute tokens for experts. Their callers allocate the outputs; these never fill them."""

from typing import Any

from nemo_overlap.emulator.device import DEVICE, beyond_the_emulator, require

__all__ = [
    "_make_chunk_sort_map_kernel",
    "_permute_kernel",
    "_row_id_map_pass_1_kernel",
    "_row_id_map_pass_2_kernel",
    "_row_id_map_pass_3_kernel",
    "_sort_chunks_by_map_kernel",
    "_unpermute_bwd_with_merging_probs_kernel",
    "_unpermute_kernel",
    "fused_multi_row_padding",
    "fused_multi_row_unpadding",
]


def fused_multi_row_padding(source: Any, target: Any, source_rows: list[int], target_rows: list[int]) -> None:
    require(len(source_rows) == len(target_rows), f"Padding {len(source_rows)} pieces into {len(target_rows)}.")
    require(sum(source_rows) <= len(source) and sum(target_rows) <= len(target), "Padding beyond a tensor's rows.")


def _permute_kernel(*args: Any, **kwargs: Any) -> None:
    if DEVICE.computes:
        beyond_the_emulator("the arithmetic of the fused permutation")


fused_multi_row_unpadding = fused_multi_row_padding
_row_id_map_pass_1_kernel = _row_id_map_pass_2_kernel = _row_id_map_pass_3_kernel = _permute_kernel
_unpermute_kernel = _unpermute_bwd_with_merging_probs_kernel = _permute_kernel
_make_chunk_sort_map_kernel = _sort_chunks_by_map_kernel = _permute_kernel
