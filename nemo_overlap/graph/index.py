"""Builds a recipe's data indices ahead of the job, so that its GPUs need not wait for them."""

import fiddle as fdl
import torch.distributed as dist

from nemo_overlap.graph.build import build_recipe
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe


def build_index(recipe: Recipe, keys: Pins) -> str:
    """Builds the indices, and returns the folder that holds them."""
    graph = build_recipe(recipe, keys)
    trainer = graph.trainer
    data = fdl.build(graph.data)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # a blend asks for its rank
    try:
        data.build(trainer.max_steps, trainer.val_check_interval, trainer.limit_val_batches, trainer.limit_test_batches)
    finally:
        dist.destroy_process_group()
    folder: str = graph.data.index_mapping_dir
    return folder
