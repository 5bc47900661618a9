"""Ships this package with a Slurm job, beside whatever the user's own packager ships."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import nemo_run as run

import nemo_overlap

FOLDER = "overlap_boot"  # in the job's folder, next to `code`
_MAIN = """\
import os
import sys

from nemo_overlap.node.boot import main

here = os.path.dirname(os.path.abspath(__file__))
sys.path.append(os.path.join(here, "bindings"))  # last, so that the node's own come first
main(here)
"""


@dataclass(kw_only=True)
class WithBootStage(run.Packager):
    """Copies this package into the job's folder, which NeMo-Run takes to the cluster whole.

    The copy stays out of the user's archive, so neither can overwrite the other. Saved jobs name this class.
    """

    inner: run.Packager = field(default_factory=run.Packager)

    def __post_init__(self) -> None:
        self._checks: list[Callable[[], None]] = []  # no field, so a saved job lacks them

    def before_shipping(self, check: Callable[[], None]) -> None:
        """Has `package` make a call. By then the experiment's folder exists, and all plugins have had their turn."""
        self._checks.append(check)

    def package(self, path: Path, job_dir: str, name: str) -> str | None:
        for check in self._checks:
            check()
        target = Path(job_dir, FOLDER)
        # Following links brings `recipes` and `plugins` along from an editable install. The bytecode comes too, with
        # its times, so that thousands of tasks do not each compile the boot stage.
        shutil.copytree(Path(nemo_overlap.__file__).parent, target / "nemo_overlap", dirs_exist_ok=True)
        (target / "bindings").mkdir(exist_ok=True)
        shutil.copy2(str(metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")), target / "bindings")
        (target / "__main__.py").write_text(_MAIN)
        if isinstance(self.inner, run.GitArchivePackager):  # NeMo-Run does this for a packager of that type only
            top = subprocess.run(["git", "rev-parse", "--show-toplevel"], check=True, stdout=subprocess.PIPE, text=True)
            path = Path(top.stdout.rstrip("\n"))
        archive: str | None = self.inner.package(path, job_dir, name)
        return archive

    def setup(self) -> None:
        self.inner.setup()
