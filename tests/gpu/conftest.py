import pytest
import torch

from nemo_overlap.training.userbuffers import te_version


@pytest.fixture(autouse=True)
def _two_gpus():
    if torch.cuda.device_count() < 2 or te_version() is None:
        pytest.skip("needs two GPUs and Transformer Engine")
