import pytest

from tests.gpu.cuda_cases import ANSWERS

pytestmark = pytest.mark.gpu


def test_cuda_gives_the_answers_that_the_emulator_is_held_to(child):
    assert child("cuda_cases") == ANSWERS
