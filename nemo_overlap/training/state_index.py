"""The index of a checkpoint's optimizer state.

Megatron saves that state as it lies in the buckets of one layout. The index says which part of which of the model's
tensors each stretch of a bucket belongs to, and so lets any other layout find its own parts.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from nemo_overlap.mcore.ranks import gather
from nemo_overlap.training.boxes import Box

_IN_BUCKETS = "dp_reshardable"  # Megatron's name for the format


class Piece(NamedTuple):
    """A stretch of one rank's parameter. Most have one; a gated MLP's has one for each half."""

    tensor: str  # the checkpoint's key for the whole model's tensor
    box: Box  # within that tensor
    start: int  # within the parameter
    padded: bool  # the tensor's size may depend on the layout, as a vocabulary's does


class Place(NamedTuple):
    """Where the state of a piece is saved."""

    tensor: str
    box: Box
    bucket: str  # the checkpoint's key, less the name of the state
    start: int  # within the bucket
    remainders: bool  # the master weights hold only the 16 bits that the bf16 weights lack


@dataclass(frozen=True)
class StateIndex:
    places: tuple[Place, ...]
    settings: dict[str, str]  # the checkpoint's keys for the parameter groups and the loss scale, by Megatron's names

    def to_json(self) -> str:
        return json.dumps({"places": self.places, "settings": self.settings})

    @classmethod
    def from_json(cls, text: str) -> "StateIndex":
        stored = json.loads(text)
        places = (Place(tensor, Box(*map(tuple, box)), *rest) for tensor, box, *rest in stored["places"])
        return cls(tuple(places), stored["settings"])


def pieces_by_parameter(model_state: dict[str, Any]) -> dict[Any, list[Piece]]:
    """Reads a model's sharded state dict. Leaves out a parameter that is rearranged as it is saved."""
    shards = (each for each in nested_values(model_state) if isinstance(each, ShardedTensor | ShardedTensorFactory))
    return {shard.data: pieces for shard in shards if (pieces := _pieces(shard))}


def _pieces(shard: Any) -> list[Piece]:
    if isinstance(shard, ShardedTensor):
        return [_piece(shard, start=0)]
    whole = torch.empty(shard.data.shape, device="meta")
    parts = list(nested_values([replace(shard, data=whole).build()]))
    are_stretches = all(
        isinstance(part, ShardedTensor)
        and part.data.is_contiguous()
        and part.data.untyped_storage() is whole.untyped_storage()
        for part in parts
    )
    return [_piece(part, part.data.storage_offset()) for part in parts] if are_stretches else []


def _piece(shard: Any, start: int) -> Piece:
    box = Box(tuple(shard.global_offset), (1,) * shard.prepend_axis_num + tuple(shard.local_shape))
    return Piece(shard.key, box, start, shard.allow_shape_mismatch)


def build_index(optimizers: list[Any], states: list[Any], pieces: dict[Any, list[Piece]]) -> StateIndex | None:
    """Indexes the sharded state dicts of a rank's chained optimizers. Collective over all ranks.

    Returns None if some state is not in buckets, or some parameter has no pieces.
    """
    pairs = list(zip(optimizers, states, strict=True))
    own = None
    if all(_can_be_indexed(optimizer, state, pieces) for optimizer, state in pairs):
        places = tuple(place for optimizer, state in pairs for place in _places(optimizer, state, pieces))
        own = StateIndex(
            places, {name: states[0][name].key for name in ("optimizer", "grad_scaler") if name in states[0]}
        )
    gathered = gather(own)
    indices = [index for index in gathered if index]
    if len(indices) < len(gathered):
        return None
    return StateIndex(tuple(sorted(place for index in indices for place in index.places)), indices[0].settings)


def _can_be_indexed(optimizer: Any, state: Any, pieces: dict[Any, list[Piece]]) -> bool:
    return (
        state.get("param_state_sharding_type") == _IN_BUCKETS
        and not optimizer.config.optimizer_cpu_offload  # it keeps copies of the state that only its own loader fills
        and all(parameter in pieces for buffer in optimizer.buffers for parameter in buffer.params)
    )


def _places(optimizer: Any, state: Any, pieces: dict[Any, list[Piece]]) -> list[Place]:
    if optimizer.data_parallel_group.rank() or optimizer.distributed_optimizer_instance_id:
        return []  # its replicas have the same buckets
    places = []
    for number, buffer in enumerate(optimizer.buffers):
        (saved_buckets,) = state["param_state"][number].values()
        for parameter, (start, _, bucket) in buffer.param_index_map.items():
            master = saved_buckets[bucket][0]["param"]
            key, remainders = master.key.removesuffix(".param"), master.dtype == torch.int16
            in_bucket = start - buffer.buckets[bucket].offset
            places += [
                Place(each.tensor, each.box, key, in_bucket + each.start, remainders) for each in pieces[parameter]
            ]
    return places
