"""Transformer Engine's own `initialize_ub`, from its wheel, over a stand-in for its native code."""

import ast
import enum
import functools
import os
import subprocess
import sys
import tempfile
import types
import typing
import warnings
import zipfile
from pathlib import Path

import torch

from tests.support.commands import ROOT

NEWEST = "2.21.0"  # what "newest" stands for, unless TEST_NEWEST_TE=1 asks the package index
VERSIONS = ("2.4.0", "2.9.0", "newest")
_WANTED = ("initialize_ub", "destroy_ub", "get_ub", "UserBufferQuantizationMode")


def _download(requirement, folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, requirement]
    subprocess.run(command, check=True, capture_output=True)


@functools.cache
def _newest():
    if os.environ.get("TEST_NEWEST_TE") != "1":
        return NEWEST
    with tempfile.TemporaryDirectory() as folder:  # not the cache, which would keep today's answer for good
        _download("transformer-engine", folder)
        return next(Path(folder).glob("*.whl")).name.split("-")[1]


def _wheel(version):
    if version == "newest":
        version = _newest()
    folder = ROOT / ".cache/transformer-engine" / version
    if not list(folder.glob("*.whl")):
        _download(f"transformer-engine=={version}", folder)
    return next(folder.glob("*.whl"))


class Buffer(types.SimpleNamespace):
    def __init__(self, shape, dtype, helper, tp_size, *others, **options):
        super().__init__(shape=shape, dtype=dtype, tp_size=tp_size, **options)


def install(version, monkeypatch, multicast=True):
    """Returns `transformer_engine.pytorch.module.base`, whose `made` lists every buffer ever created."""
    wheel = _wheel(version)
    source = ast.parse(zipfile.ZipFile(wheel).read("transformer_engine/pytorch/module/base.py"))
    # The rest of the module needs CUDA to be imported at all.
    source.body = [node for node in source.body if getattr(node, "name", None) in _WANTED or _is_constant(node)]

    made = []

    def create(*args, **kwargs):
        made.append(Buffer(*args, **kwargs))
        return made[-1]

    tex = types.SimpleNamespace(
        device_supports_multicast=lambda: multicast,
        ubuf_built_with_mpi=lambda: False,
        get_stream_priority_range=lambda: (0, -1),
        CommOverlapHelper=lambda *groups: None,
        CommOverlapType=enum.Enum("CommOverlapType", "RS AG"),
        CommOverlap=create,
        CommOverlapP2P=create,
    )
    base = types.ModuleType("transformer_engine.pytorch.module.base")
    vars(base).update({name: getattr(typing, name) for name in ("Dict", "List", "Optional", "Union")})
    vars(base).update(Enum=enum.Enum, os=sys.modules["os"], torch=torch, warnings=warnings, tex=tex, made=made)
    vars(base).update(
        _NUM_MAX_UB_STREAMS=3, get_workspace=lambda: torch.empty(1), get_cublas_workspace_size_bytes=lambda: 1
    )
    exec(compile(source, wheel.name, "exec"), vars(base))

    package = types.ModuleType("transformer_engine")
    package.__version__ = wheel.name.split("-")[1]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(sys.modules, base.__name__, base)
    return base


def _is_constant(node):
    return isinstance(node, ast.Assign) and not any(isinstance(part, ast.Name) for part in ast.walk(node.value))


def forbid_in_ranks(folder):
    """With `folder` on PYTHONPATH, a process that has booted dies if it imports Transformer Engine."""
    source = "import os\nif 'NEMO_OVERLAP_NODE' in os.environ: os._exit(9)\nraise ModuleNotFoundError"
    (folder / "transformer_engine.py").write_text(source)
