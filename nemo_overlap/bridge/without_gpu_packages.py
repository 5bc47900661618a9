"""Lets Bridge be imported for a rehearsal or a preflight, where packages that it does not need there are missing."""

import contextlib
import importlib
import importlib.abc
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import NonCallableMock

from nemo_overlap.sources import find_source

# Bridge imports these unguarded: for LoRA, for restarts inside a process, and for images.
_UNNEEDED = ("transformer_engine", "nvidia_resiliency_ext", "megatron.energon")


class _Absent(ModuleType):
    """Has an empty class of every name, to derive from and to annotate with."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].islower():  # a module, or a function
            return _Absent(name)
        return _empty_class(name)


def _empty_class(name: str) -> type:
    return type(name, (), {"__class_getitem__": classmethod(lambda kind, _: kind)})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: list[str]) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)

    def covers(self, name: str) -> bool:
        return f"{name}.".startswith(self._prefixes)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if self.covers(name) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def import_bridge() -> None:
    """Only Bridge's own modules see the stand-ins. Megatron comes first, to find out for itself what is missing."""
    for module in ("core", "core.models.gpt.gpt_layer_specs", "core.optimizer", "training"):
        importlib.import_module(f"megatron.{module}")
    # Without Transformer Engine, Megatron's layers over it are mocks, which Bridge 0.8 cannot mix into its classes.
    layers = vars(importlib.import_module("megatron.core.extensions.transformer_engine"))
    mocks = [name for name, value in layers.items() if name.startswith("TE") and isinstance(value, NonCallableMock)]
    layers.update({name: _empty_class(name) for name in mocks})
    with stand_ins():
        importlib.import_module("megatron.bridge.training.pretrain")
        importlib.import_module("megatron.bridge.training.gpt_step")


@contextlib.contextmanager
def stand_ins() -> Iterator[None]:
    """Inside, an import of one of the missing packages succeeds."""
    finder = _Finder([package for package in _UNNEEDED if not find_source(package)])
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if finder.covers(name)}
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in list(filter(finder.covers, sys.modules)):
            del sys.modules[name]
        sys.modules.update(hidden)
