"""Calls a function in a process whose NeMo was imported over Transformer Engine's Python. One import serves all."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from unittest import mock

from tests.support.commands import ROOT


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.emulated_imports"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


def in_own_process(function, *args, **kwargs):
    with ProcessPoolExecutor(1, _server()) as pool:
        return pool.submit(function, *args, **kwargs).result()
