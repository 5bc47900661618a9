"""Synthetic tokens that can be learnt. NeMo's are uniformly random, so on them no loss ever falls."""

from typing import Any

import torch
from torch.utils.data import Dataset, default_collate

from nemo_overlap.training.synthetic_data import ResumableMockData

_DISTINCT_TOKENS = 61


class CountingData(ResumableMockData):
    def setup(self, stage: str = "") -> None:
        self._train_ds = _Counting(self.num_train_samples, self.seq_length)
        self._validation_ds = _Counting(self.num_val_samples, self.seq_length)
        self._test_ds = _Counting(self.num_test_samples, self.seq_length)


class _Counting(Dataset):
    """Samples that count on, each from a start of its own, in steps of one, two or three."""

    collate_fn = staticmethod(default_collate)

    def __init__(self, samples: int, seq_length: int) -> None:
        self._samples = samples
        self._seq_length = seq_length

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> dict[str, Any]:
        length = self._seq_length
        tokens = (7 * index + (1 + index % 3) * torch.arange(length + 1)) % _DISTINCT_TOKENS
        return {
            "tokens": tokens[:-1],
            "labels": tokens[1:],
            "loss_mask": torch.ones(length),
            "position_ids": torch.arange(length),
            "attention_mask": torch.ones(1, length, length, dtype=torch.bool).triu(1),
        }
