"""Ships this package with a Slurm job, beside whatever the user's own packager ships."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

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
CLOSING = "closing.py"  # in that folder; the batch script runs it once the ranks are gone
_CLOSING = """\
import sys

from nemo_overlap.status.closing import main

main(sys.argv[1:])
"""
TUNER = "tuner.py"  # and this one beside the trials of a tuning
_TUNER = """\
import os
import sys

from nemo_overlap.tuning.in_allocation import main

sys.path.append(os.path.join(os.path.dirname(os.path.abspath(__file__)), "bindings"))
main()
"""


# By experiment, because NeMo-Run calls only the first packager of the jobs that share a name.
_CHECKS: dict[Path, list[Callable[[], None]]] = {}


def before_shipping(executor: Any, check: Callable[[], None]) -> None:
    """Arranges a call for when the experiment's folder exists, and all plugins have had their turn."""
    if executor.experiment_dir:
        _CHECKS.setdefault(Path(executor.experiment_dir), []).append(check)


@dataclass(kw_only=True)
class WithBootStage(run.Packager):
    """Copies this package into the job's folder, which NeMo-Run takes to the cluster whole.

    The copy stays out of the user's archive, so neither can overwrite the other. Saved jobs name this class.
    """

    inner: run.Packager = field(default_factory=run.Packager)

    def package(self, path: Path, job_dir: str, name: str) -> str | None:
        for check in _CHECKS.pop(Path(job_dir).parent, ()):
            check()
        target = Path(job_dir, FOLDER)
        # Following links brings `recipes` and `plugins` along from an editable install. The bytecode comes too, with
        # its times, so that thousands of tasks do not each compile the boot stage.
        shutil.copytree(Path(nemo_overlap.__file__).parent, target / "nemo_overlap", dirs_exist_ok=True)
        (target / "bindings").mkdir(exist_ok=True)
        shutil.copy2(str(metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")), target / "bindings")
        (target / "__main__.py").write_text(_MAIN)
        (target / CLOSING).write_text(_CLOSING)
        (target / TUNER).write_text(_TUNER)
        if isinstance(self.inner, run.GitArchivePackager):  # NeMo-Run does this for a packager of that type only
            top = subprocess.run(["git", "rev-parse", "--show-toplevel"], check=True, stdout=subprocess.PIPE, text=True)
            path = Path(top.stdout.rstrip("\n"))
        archive: str | None = self.inner.package(path, job_dir, name)
        return archive

    def setup(self) -> None:
        self.inner.setup()
