"""Finds Transformer Engine's Python source, and downloads it where it is not installed."""

import hashlib
import importlib.machinery
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from nemo_overlap.plan.findings import JobError, error

SOURCE_VARIABLE = "NEMO_OVERLAP_TE_SOURCE"
_SERIES = "2.9"  # that of NVIDIA's image, which our stand-ins follow
_VERSION = f"{_SERIES}.0"
_WHEEL_SHA256 = "953147ed4c490e54c9884bb0d876a1341f05c5c5b7d304bf61f4740f6faee5af"
_REQUIREMENT = f"transformer-engine=={_VERSION}"
_WAY_OUT = (
    f"On a machine that can, run `pip download --no-deps {_REQUIREMENT}`; unzip that wheel into a folder here, and "
    f"set {SOURCE_VARIABLE} to the folder."
)


def find_source() -> Path:
    """Returns the folder that holds the package: the user's, the installed one, or the cached wheel's."""
    if named := os.environ.get(SOURCE_VARIABLE):
        folder = Path(named).expanduser().resolve()
        if not (_has_package(folder) and any(folder.glob("transformer_engine-*-info"))):
            problem = f"{SOURCE_VARIABLE}={named!r} holds no transformer_engine/pytorch with its .dist-info beside it."
            raise JobError(error("te-source", f"{problem} {_WAY_OUT}"))
        return folder
    spec = importlib.machinery.PathFinder.find_spec("transformer_engine")
    installed = Path(spec.origin).parents[1] if spec and spec.origin else None
    # Another release calls native functions that we lack, or with other arguments.
    if installed and _has_package(installed) and any(installed.glob(f"transformer_engine-{_SERIES}.*-info")):
        return installed
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nemo_overlap" / f"transformer-engine-{_VERSION}"
    if not _has_package(folder):
        try:
            _download(folder)
        except OSError as problem:
            raise _unavailable(str(problem)) from None
    return folder


def _has_package(folder: Path) -> bool:
    return (folder / "transformer_engine/pytorch/__init__.py").is_file()


def _download(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-E", "-m", "pip"]  # -E: our own start-up hook may be on PYTHONPATH
        command = [*pip, "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch, _REQUIREMENT]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise _unavailable(done.stderr.strip().rpartition("\n")[2])
        wheel = next(Path(scratch).glob("*.whl"))
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _WHEEL_SHA256:
            raise _unavailable(f"{wheel.name} is not the file that NVIDIA published")
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(unpacked)
        try:
            unpacked.rename(folder)
        except OSError:
            if not _has_package(folder):  # else another rank was quicker
                raise


def _unavailable(cause: str) -> JobError:
    problem = f"The emulated GPU needs Transformer Engine's Python, and cannot fetch it: {cause.rstrip('.')}."
    return JobError(error("te-source", f"{problem} {_WAY_OUT}"))
