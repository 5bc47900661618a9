"""Our attention kernels and the merging of their results, against plain attention in fp32.

One process plays every member of a ring in turn. The same cases run on the CPU, which keeps the test itself right.
"""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.commands import ROOT

TOKENS, BATCH, HEADS = 256, 2, 4


@pytest.fixture(scope="module")
def ring_attention():
    """Loads the two files without their packages, which need NeMo and Megatron."""
    folder, package = ROOT / "nemo_overlap/training/context", "nemo_overlap.training.context"
    kernels = SimpleNamespace(**runpy.run_path(str(folder / "kernels.py")))
    modules = {package: SimpleNamespace(kernels=kernels), f"{package}.route": SimpleNamespace(Route=LocalRoute)}
    with patch.dict(sys.modules, modules):
        return runpy.run_path(str(folder / "ring.py"))["ring_attention"]


class LocalRoute:
    """Hands a member the others' blocks, and adds the gradients that it would send on to `totals`."""

    def __init__(self, index, blocks, totals):
        self.index, self.length, self._blocks, self._totals = index, len(blocks), blocks, totals

    def blocks(self, own):
        for step in range(self.length):
            yield self._owner(step), self._blocks[self._owner(step)] if step else own

    def pass_gradient(self, step, gradient):
        self._totals[self._owner(step)] += gradient
        return SimpleNamespace(wait=lambda: torch.zeros_like(gradient))

    def _owner(self, step):
        return (self.index - step) % self.length


def plain_attention(query, key, value, scale):
    key, value = (tensor.repeat_interleave(HEADS // tensor.shape[2], dim=2) for tensor in (key, value))
    scores = torch.einsum("qbhc,kbhc->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,kbhc->qbhc", scores.masked_fill(future, -torch.inf).softmax(-1), value)


def over_a_ring(ring_attention, members, query, key, value, gradient, scale):
    """Returns the output, and the gradients of query, key and value."""
    chunks = torch.arange(TOKENS, device=query.device).chunk(2 * members)
    held = [torch.cat([chunks[member], chunks[-1 - member]]) for member in range(members)]
    blocks = [torch.stack([key[rows], value[rows]]) for rows in held]
    totals = [torch.zeros_like(block, dtype=torch.float32) for block in blocks]
    outputs, query_gradients = [], []
    for member, rows in enumerate(held):
        inputs = [tensor[rows].requires_grad_() for tensor in (query, key, value)]
        output = ring_attention(*inputs, LocalRoute(member, blocks, totals), scale)
        of_query, *of_block = torch.autograd.grad(output, inputs, gradient[rows])
        totals[member] += torch.stack(of_block)  # all of it in a ring of one, and otherwise zero
        outputs.append(output.detach())
        query_gradients.append(of_query)
    in_order = torch.cat(held).argsort()
    return [tensor[in_order] for tensor in (torch.cat(outputs), torch.cat(query_gradients), *torch.cat(totals, dim=1))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("members", "kv_heads", "channels", "scale"), [(1, 4, 64, None), (2, 1, 128, None), (4, 2, 128, 0.05)]
)
def test_forward_and_backward(ring_attention, device, dtype, members, kv_heads, channels, scale):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    random = torch.Generator().manual_seed(0)
    shapes = [(TOKENS, BATCH, heads, channels) for heads in (HEADS, kv_heads, kv_heads, HEADS)]
    *inputs, gradient = (torch.randn(shape, generator=random).to(dtype) for shape in shapes)

    exact = [tensor.float().requires_grad_() for tensor in inputs]
    output = plain_attention(*exact, scale)
    expected = [output.detach(), *torch.autograd.grad(output, exact, gradient.float())]
    found = over_a_ring(ring_attention, members, *(tensor.to(device) for tensor in (*inputs, gradient)), scale)

    for name, ours, plain in zip(("output", "query", "key", "value"), found, expected, strict=True):
        # Each of a few roundings costs at most half of eps. A wrong mask or merge costs tenths.
        assert (ours.float().cpu() - plain).norm() / plain.norm() < 2 * torch.finfo(dtype).eps, name
