"""Bridge with Transformer Engine's Python and an emulated GPU, since its checks of a config ask for both."""

import os

import pytest

from nemo_overlap.bridge.without_gpu_packages import import_bridge
from nemo_overlap.emulator import te_import, te_source
from nemo_overlap.emulator.device import DEVICE, Board
from nemo_overlap.plan.records.hardware import GPUS

te_import.intercept(te_source.find_source(te_source.FOR_BRIDGE))
import_bridge()


def board_of(key):
    gpu = GPUS[key]
    return Board(key, gpu.capability, int(gpu.memory_gib * 2**30), gpu.gpus_per_node, gpu.multicast)


@pytest.fixture(scope="session")
def _emulated_gpu():
    from nemo_overlap.emulator import cuda

    DEVICE.board = board_of("h100")
    cuda.install()


@pytest.fixture
def finalise(_emulated_gpu, monkeypatch):
    """Does to a config what `pretrain` does first, on the plan's GPUs."""
    from megatron.bridge.training.config import runtime_config_update

    def finalised(config, plan):
        DEVICE.board = board_of(plan.gpu)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | plan.env | {"WORLD_SIZE": str(plan.job.gpus)})
            runtime_config_update(config)
        return config

    return finalised
