"""Builds an environment with the releases in NVIDIA's image, and without this package.

    python -m tests.image.environment FOLDER

It starts from hard links to what NeMo needs in this environment, torch included, and pip replaces what differs. That
takes a fraction of a new install's time and disk.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def needed_by(*requirements):
    """The installed distributions that these requirements bring along."""
    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                further = map(Requirement, metadata.requires(name) or ())
                waiting += [each for each in further if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def borrow(name, prefix):
    for file in metadata.files(name):
        source = Path(os.path.normpath(file.locate()))
        bytecode = [Path(importlib.util.cache_from_source(source))] if source.suffix == ".py" else []
        for path in filter(Path.is_file, [source, *bytecode]):
            _place(path, prefix / path.relative_to(sys.prefix), prefix)


def _place(source, target, prefix):
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.parent == prefix / "bin":  # a copy, because it gets rewritten
        shutil.copy(source, target)
        return
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copy2(source, target)


def build(prefix):
    venv.create(prefix, clear=True, symlinks=True)
    for name in needed_by("nemo-toolkit[llm]", "nemo-run", "megatron-core"):
        borrow(name, prefix)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "--requirement", REQUIREMENTS], check=True)
    for script in (prefix / "bin").iterdir():  # a script names its Python, which lies elsewhere in a container
        if not script.is_symlink() and script.is_file():
            script.write_bytes(re.sub(rb"\A#!.*python.*", b"#!/usr/bin/env python", script.read_bytes()))


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
