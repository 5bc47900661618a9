"""This folder must load with only torch, nvidia-ml-py and pytest installed, and the checkout on the path."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.commands import ROOT


@pytest.fixture(autouse=True)
def _a_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def child():
    """Runs a module of this folder in a process of its own, and returns the JSON that it prints last."""

    def run(module, *arguments, env=None):
        words = [sys.executable, "-m", f"tests.gpu.{module}", *map(str, arguments)]
        done = subprocess.run(
            words, env=os.environ | (env or {}), cwd=ROOT, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
