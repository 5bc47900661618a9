"""The stand-in for pyxis follows the rules that the other tests rely on."""

import os
import sys

import pytest

from tests.support.commands import ROOT
from tests.support.container import PYTHON_HOME

pytestmark = pytest.mark.ranks

IMAGE = "/images/plain.sqsh"


@pytest.fixture(scope="module")
def inside(cluster):
    """Runs a shell command in two tasks, and returns the lines that they print."""
    cluster.containers.add_image(IMAGE, sys.prefix, {"LISTED": "image", "UNLISTED": "image"})

    def run(command, *flags):
        env = os.environ | dict.fromkeys(("LISTED", "UNLISTED", "OTHER"), "job")
        srun = ["--nodes=2", f"--container-image={IMAGE}", "--no-container-mount-home", *flags]
        return sorted(cluster.ask("srun", *srun, "bash", "-c", command, env=env).splitlines())

    return run


def test_the_images_variables_win_unless_listed(inside):
    said = inside("echo $RANK $LOCAL_RANK $LISTED $UNLISTED $OTHER", "--container-env=UNSET,LISTED")
    assert said == ["0 0 job image job", "1 0 job image job"]


def test_only_the_mounts_and_the_driver_are_there(inside, tmp_path):
    for name in ("open", "locked", "unmounted"):
        (tmp_path / name).mkdir()
    mounts = f"--container-mounts={tmp_path}/open:/open,{tmp_path}/locked:/locked:ro"
    paths = f"/open /locked {tmp_path}/unmounted {ROOT}/Makefile $FAKE_DRIVER/libnvidia-ml.so.1"
    command = f"pwd; touch file /open/file; ls -d {paths} | xargs -n1 basename; which python srun scontrol squeue"

    said = inside(command, mounts, "--container-workdir=/locked")

    assert set(said) == {"/locked", "open", "locked", "libnvidia-ml.so.1", f"{PYTHON_HOME}/bin/python"}
    assert list(tmp_path.glob("*/file")) == [tmp_path / "open/file"]


def test_a_missing_mount_stops_the_step(cluster, inside):
    assert inside("echo ran", "--container-mounts=/runs/missing:/missing") == []
    assert cluster.final_state(cluster.last_job()) == "FAILED"
