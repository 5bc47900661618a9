"""Regions of a tensor, judged by torch's own indexing."""

from itertools import combinations

import pytest
import torch

from nemo_overlap.training.boxes import Box


@pytest.mark.parametrize("shape", [(5,), (3, 4), (1, 3, 4), (2, 3, 2), (3, 1)])
def test_every_stretch_of_a_box_is_tiled_in_order_by_few_boxes(shape):
    whole = Box((0,) * len(shape), (8,) * len(shape))
    tensor, box = torch.arange(whole.size).view(whole.shape), Box((2,) * len(shape), shape)
    flat = tensor[box.within(whole)].flatten().tolist()
    for start, stop in combinations(range(-1, box.size + 2), 2):
        parts = [(first, tensor[part.within(whole)].flatten().tolist()) for first, part in box.part(start, stop)]
        assert [value for _, values in parts for value in values] == flat[max(start, 0) : stop]
        assert all(flat[first] == values[0] for first, values in parts)
        assert len(parts) < 2 * len(shape)


def test_boxes_overlap_only_where_they_share_elements():
    box = Box((0, 2), (4, 4))
    assert box.overlap(Box((3, 0), (5, 3))) == Box((3, 2), (1, 1))
    assert box.overlap(Box((4, 2), (1, 4))) is None
