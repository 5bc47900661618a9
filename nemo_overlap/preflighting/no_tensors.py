"""Has a checkpoint's shards checked, and not written."""

from functools import partial
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest
from megatron.core.dist_checkpointing.strategies.base import AsyncSaveShardedStrategy


class _CheckOnly(AsyncSaveShardedStrategy):
    """Takes a checkpoint's shards as Megatron's writer would, and writes none."""

    can_handle_sharded_objects = True

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> Any:
        for shard in nested_values(sharded_state_dict):
            shard.validate_metadata_integrity()
        return AsyncRequest(None, (), [])


def write_no_tensors() -> None:
    def save(real_save: Any, *args: Any, **kwargs: Any) -> Any:
        # Whether the shards cover each tensor takes the other ranks' answers.
        ours = {"sharded_strategy": _CheckOnly("torch_dist", 1), "validate_access_integrity": False}
        return real_save(*args, **kwargs | ours)

    dist_checkpointing.save = partial(save, dist_checkpointing.save)
