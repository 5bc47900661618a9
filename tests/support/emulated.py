"""Calls a function in a process whose NeMo was imported over Transformer Engine's Python. One import serves all."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

from tests.support.commands import ROOT


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.emulated_imports"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


def _print_to(out, err):
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)


def in_own_process(function, *args, **kwargs):
    # The server keeps the streams of the test that started it, so each call hands over those of its own test.
    out, err = (Connection(os.dup(stream), readable=False) for stream in (1, 2))
    with out, err, ProcessPoolExecutor(1, _server(), _print_to, (out, err)) as pool:
        return pool.submit(function, *args, **kwargs).result()
