"""The emulator against the answers of a real GPU."""

import pytest

from nemo_overlap.emulator.device import Board
from tests.gpu.cuda_cases import ANSWERS, answer
from tests.support.emulated import in_own_process

# docs/emulator.md names each kind.
UNLIKE_CUDA = {
    "memory: just under 12 MiB",
    "memory: layer norm and what it saves",
    "capture: a number assigned by indices",
    "devices: a sum with a host tensor",
    "devices: a product with a host matrix",
    "devices: the GPU's indices into a host tensor",
    "devices: numpy",
    "devices: pinning a GPU tensor",
    "pinning: a new host tensor",
    "nccl: a premultiplied sum in bf16",
}


def emulated_answer(name):
    from nemo_overlap.emulator import gpu

    gpu.install(Board("test", (9, 0), 80 * 2**30, 8), computes=name.startswith("nccl"))
    return answer(name)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in UNLIKE_CUDA])
def test_the_answer_is_cudas(name):
    assert in_own_process(emulated_answer, name) == ANSWERS[name]


@pytest.mark.parametrize("name", sorted(UNLIKE_CUDA))
def test_the_manual_lists_no_difference_that_is_gone(name):
    assert in_own_process(emulated_answer, name) != ANSWERS[name]
