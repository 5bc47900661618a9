"""The kernels that pad and permute tokens for experts. Their callers allocate the outputs.

The permutations are Triton's. They are also given sizes and strides, which the tensors themselves tell.
"""

from typing import Any

import torch

from nemo_overlap.emulator.device import DEVICE, require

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


fused_multi_row_unpadding = fused_multi_row_padding


def _row_id_map_pass_1_kernel(routing_map: Any, row_map: Any, *launch: Any) -> None:
    """Writes for each token its permuted rows, their experts, and their number. This does the work of all passes."""
    if DEVICE.computes:
        routed = routing_map.bool()
        by_expert = routed.t().flatten().cumsum(0).view(routed.t().shape).t() - 1
        rows, experts = torch.where(routed, by_expert, -1).sort(dim=1, descending=True)
        row_map.copy_(torch.cat((rows, experts, routed.sum(1, keepdim=True)), dim=1))


def _row_id_map_pass_2_kernel(*launch: Any) -> None:
    pass


_row_id_map_pass_3_kernel = _row_id_map_pass_2_kernel


def _routes(row_map: Any, permuted: Any) -> tuple[Any, Any, Any]:
    """Returns the token, the expert and the permuted row of every choice that the router made."""
    width = row_map.shape[1] // 2
    tokens, places = (torch.arange(width) < row_map[:, -1:]).nonzero(as_tuple=True)
    require(len(tokens) <= len(permuted), f"{len(tokens)} routed tokens overrun a tensor of {len(permuted)} rows.")
    return tokens, row_map[tokens, width + places].long(), row_map[tokens, places].long()


def _permute_kernel(
    source: Any, permuted: Any, row_map: Any, probs: Any, scales: Any, permuted_probs: Any, *launch: Any, **flags: Any
) -> None:
    if DEVICE.computes:
        tokens, experts, rows = _routes(row_map, permuted)
        permuted[rows] = source[tokens]
        if probs is not None:
            permuted_probs[rows] = probs[tokens, experts]
            permuted[rows[probs[tokens, experts] == 0]] = 0  # these only pad an expert to its capacity


def _unpermute_kernel(
    permuted: Any, merged: Any, row_map: Any, weights: Any, permuted_probs: Any, probs: Any, *launch: Any, **flags: Any
) -> None:
    if DEVICE.computes:
        tokens, experts, rows = _routes(row_map, permuted)
        terms = permuted[rows].float()
        if weights is not None:
            terms *= weights[tokens, experts, None]
        merged.copy_(terms.new_zeros(merged.shape).index_add_(0, tokens, terms))
        if probs is not None:
            probs.zero_()[tokens, experts] = permuted_probs[rows]


def _unpermute_bwd_with_merging_probs_kernel(
    gradient: Any,
    permuted_gradient: Any,
    permuted: Any,
    weights: Any,
    weights_gradient: Any,
    row_map: Any,
    *launch: Any,
    **flags: Any,
) -> None:
    if DEVICE.computes:
        tokens, experts, rows = _routes(row_map, permuted)
        upstream = gradient[tokens].float()
        permuted_gradient[rows] = (upstream * weights[tokens, experts, None]).to(permuted_gradient.dtype)
        weights_gradient.zero_()[tokens, experts] = (upstream * permuted[rows]).sum(1).to(weights_gradient.dtype)


def _make_chunk_sort_map_kernel(sizes: Any, order: Any, destinations: Any, *launch: Any, **flags: Any) -> None:
    if DEVICE.computes:
        total = int(sizes.sum())
        require(total == len(destinations), f"Chunks of {total} rows in all, of a tensor with {len(destinations)}.")
        chunks = torch.arange(total).split(sizes.tolist())
        destinations.copy_(torch.cat([chunks[index] for index in order.tolist()]).argsort())


def _sort_chunks_by_map_kernel(
    source: Any,
    target: Any,
    destinations: Any,
    probs: Any,
    target_probs: Any,
    *launch: Any,
    FORWARD: bool,
    **flags: Any,
) -> None:
    if DEVICE.computes:
        origins = destinations.argsort() if FORWARD else destinations
        target.copy_(source[origins])
        if probs is not None:
            target_probs.copy_(probs[origins])
