"""Seeds a run, and can make it repeatable to the bit."""

import random
from typing import Any

import numpy
import torch
from lightning.pytorch.callbacks import Callback
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed


class Seeded(Callback):
    """Seeds every generator of a rank. NeMo seeds every run with 1234, and has no argument for it."""

    def __init__(self, seed: int, deterministic: bool = False) -> None:
        self._seed = seed
        self._deterministic = deterministic

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # As in Megatron-LM: stages hold different layers and get different streams. Replicas must agree, and
        # Megatron's tracker adds a stream for each TP and expert rank.
        seed = self._seed + 100 * parallel_state.get_pipeline_model_parallel_rank()
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed)
        if self._deterministic:
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
