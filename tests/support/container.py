"""Containers for the test cluster: the stand-in for pyxis, and its images.

An image is a folder. It borrows this machine's system and a Python environment, and shows nothing else of the machine.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLE_IMAGE = "/images/nemo-25.11.sqsh"  # the one that examples/workspace.py names
PYTHON_HOME = "/opt/venv"
IMAGE_PATH = f"{PYTHON_HOME}/bin:/usr/local/bin:/usr/bin:/bin"
SLURM_COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")


class Containers:
    def __init__(self, folder, always_mounted):
        self.shared = folder / "shared"
        for name in ("root", "shared/images", "shared/data", "shared/runs"):
            (folder / name).mkdir(parents=True)
        _write_lines(folder / "mounts", ["/proc", "/sys", "/dev", *(f"{path}:{path}:ro" for path in always_mounted)])
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "pyxis.so", HERE / "pyxis.c"], check=True)
        self.plugstack = f"required {folder}/pyxis.so {HERE}/container_root.sh {folder}/root\n"

    def on_host(self, path):
        """Where this machine has a path of the cluster's /images, /data or /runs."""
        return self.shared / Path(path).relative_to("/")

    def add_image(self, name, environment, variables=None):
        """Makes an image with a virtual environment. Returns its top folder, which takes further files."""
        image = self.on_host(name)
        (image / "tmp").mkdir(parents=True)
        mounts = []
        for folder in map(Path, ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix)):
            if folder.is_symlink() and folder.parent == Path("/"):
                (image / folder.name).symlink_to(folder.readlink())
            elif folder.exists():
                mounts.append(f"{folder}:{folder}:ro")
        mounts.append(f"{environment}:{PYTHON_HOME}")  # writable, so that Python compiles each module only once
        commands = filter(None, (shutil.which(command, path=IMAGE_PATH) for command in SLURM_COMMANDS))
        _write_lines(image / ".mounts", [*dict.fromkeys(mounts), *(f"{os.devnull}:{path}" for path in commands)])
        variables = {"PATH": IMAGE_PATH, "PYTORCH_VERSION": "2"} | (variables or {})
        _write_lines(image / ".environment", [f"{name}={value}" for name, value in variables.items()])
        return image


def _write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
