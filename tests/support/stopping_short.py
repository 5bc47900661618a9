"""Slurm jobs whose tasks only say what they were given."""

import json
import os
import shutil
import sys

from tests.support.commands import ROOT


def write_shims(folder, python):
    """Writes a `python` and a `torchrun` that stop short, into a folder that may be mounted anywhere."""
    folder.mkdir(parents=True)
    shutil.copy(ROOT / "tests/support/stop_short.py", folder)
    stop = f'exec {python} "${{0%/*}}/stop_short.py" "$@"'
    (folder / "torchrun").write_text(f"#!/bin/bash\n{stop}\n")
    (folder / "python").write_text(f'#!/bin/bash\n[ "$1" = -m ] && {stop}\nexec {python} "$@"\n')
    for shim in folder.iterdir():
        shim.chmod(0o755)
    return folder


class Job:
    """A job that stops short of building the model."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.reports = cluster, folder, folder / "reports"
        self.reports.mkdir()
        shims = write_shims(folder / "shims", sys.executable)
        self.env = {
            "PATH": f"{shims}:{cluster.login_path}:{os.environ['PATH']}",
            "REPORTS": str(self.reports),
            "NEMORUN_HOME": str(folder / "home"),
        }

    def submit_again(self, load_recipe=False):
        """The very same batch script and saved recipe."""
        for report in self.reports.iterdir():
            report.unlink()
        if load_recipe:
            (self.reports / "load-recipe").touch()
        [script] = self.folder.glob("home/experiments/*/*/*_sbatch.sh")
        job_id = self.cluster.ask("sbatch", "--parsable", script, env=os.environ | self.env)
        return self.cluster.final_state(job_id)

    @property
    def tasks(self):
        return [json.loads(path.read_text()) for path in self.reports.glob("task-*.json")]

    @property
    def recipe(self):
        return json.loads((self.reports / "recipe.json").read_text())

    @property
    def log(self):
        [log] = self.folder.glob(f"home/experiments/**/log-*_{self.cluster.last_job()}_0.out")
        return log.read_text()
