"""Finds Transformer Engine's Python source, and downloads it where it is not installed."""

import hashlib
import importlib.machinery
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.plan.findings import JobError, error

SOURCE_VARIABLE = "NEMO_OVERLAP_TE_SOURCE"


class Release(NamedTuple):
    version: str
    wheel_sha256: str

    @property
    def series(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def requirement(self) -> str:
        return f"transformer-engine=={self.version}"

    @property
    def way_out(self) -> str:
        return (
            f"On a machine that can, run `pip download --no-deps {self.requirement}`; unzip that wheel into a folder "
            f"here, and set {SOURCE_VARIABLE} to the folder."
        )


# Those of NVIDIA's images 25.11 and 26.06, which our stand-ins follow.
FOR_NEMO = Release("2.9.0", "953147ed4c490e54c9884bb0d876a1341f05c5c5b7d304bf61f4740f6faee5af")
FOR_BRIDGE = Release("2.16.0", "ac2bb54d5217c574410079d99204b5634eb3a1137b0324f4a6dd3358982aa4f5")


def find_source(release: Release = FOR_NEMO) -> Path:
    """Returns the folder that holds the package: the user's, the installed one, or the cached wheel's."""
    if named := os.environ.get(SOURCE_VARIABLE):
        folder = Path(named).expanduser().resolve()
        if not (_has_package(folder) and any(folder.glob("transformer_engine-*-info"))):
            problem = f"{SOURCE_VARIABLE}={named!r} holds no transformer_engine/pytorch with its .dist-info beside it."
            raise JobError(error("te-source", f"{problem} {release.way_out}"))
        return folder
    spec = importlib.machinery.PathFinder.find_spec("transformer_engine")
    installed = Path(spec.origin).parents[1] if spec and spec.origin else None
    # Another release calls native functions that we lack, or with other arguments.
    if installed and _has_package(installed) and any(installed.glob(f"transformer_engine-{release.series}.*-info")):
        return installed
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nemo_overlap" / f"transformer-engine-{release.version}"
    if not _has_package(folder):
        try:
            _download(folder, release)
        except OSError as problem:
            raise _unavailable(release, str(problem)) from None
    return folder


def _has_package(folder: Path) -> bool:
    return (folder / "transformer_engine/pytorch/__init__.py").is_file()


def _download(folder: Path, release: Release) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-E", "-m", "pip"]  # -E: our own start-up hook may be on PYTHONPATH
        command = [
            *pip,
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "--dest",
            scratch,
            release.requirement,
        ]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise _unavailable(release, done.stderr.strip().rpartition("\n")[2])
        wheel = next(Path(scratch).glob("*.whl"))
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != release.wheel_sha256:
            raise _unavailable(release, f"{wheel.name} is not the file that NVIDIA published")
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(unpacked)
        try:
            unpacked.rename(folder)
        except OSError:
            if not _has_package(folder):  # else another rank was quicker
                raise


def _unavailable(release: Release, cause: str) -> JobError:
    problem = f"The emulated GPU needs Transformer Engine's Python, and cannot fetch it: {cause.rstrip('.')}."
    return JobError(error("te-source", f"{problem} {release.way_out}"))
