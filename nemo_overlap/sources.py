"""Finds an installed package as `import` would, and reads its files without running any of them."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path


@dataclass(frozen=True)
class Source:
    folders: tuple[Path, ...]  # several for a namespace package

    def read(self, file: str) -> str | None:
        path = next((folder / file for folder in self.folders if (folder / file).is_file()), None)
        return path.read_text(encoding="utf-8", errors="replace") if path else None

    @property
    def version(self) -> str | None:
        """The version that one of NVIDIA's packages states in its source. A checkout has no other metadata."""
        info = self.read("package_info.py") or ""
        parts = dict(re.findall(r"""(?m)^(\w+) = (?=["'\d])["']?([\w.+]*)["']?$""", info))
        if {"MAJOR", "MINOR", "PATCH"} <= parts.keys():
            return f"{parts['MAJOR']}.{parts['MINOR']}.{parts['PATCH']}{parts.get('PRE_RELEASE', '')}"
        return parts.get("__version__")


def find_source(module: str, ahead: Sequence[str] = ()) -> Source | None:
    """Returns where a package would be imported from, or None if it is not installed.

    `ahead` holds the folders that the importing process will have in front of this one's `sys.path`.
    """
    folders = _folders_of(module, ahead)
    return Source(tuple(map(Path, folders))) if folders else None


def _folders_of(module: str, ahead: Sequence[str]) -> list[str]:
    if module in sys.modules:
        return list(getattr(sys.modules[module], "__path__", ()))
    parent = module.rpartition(".")[0]
    within = _folders_of(parent, ahead) if parent else None
    if within == []:
        return []
    for finder in sys.meta_path:  # an editable install may have a finder of its own
        path = within
        if path is None and finder is PathFinder:
            path = [*ahead, *sys.path]
        try:
            spec = finder.find_spec(module, path)
        except KeyError:  # a folder without __init__.py, for which Python looks up the parent that we did not import
            return []
        if spec:
            return list(spec.submodule_search_locations or ())
    return []
