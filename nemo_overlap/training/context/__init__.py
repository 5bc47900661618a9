"""Context parallelism in a live trainer: its process groups, and the attention that uses them."""

from nemo_overlap.training.context.groups import NCCL_NAMES
from nemo_overlap.training.context.lifecycle import ContextParallelism

__all__ = ["NCCL_NAMES", "ContextParallelism"]
