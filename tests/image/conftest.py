import shutil
from pathlib import Path

import pytest

from tests.slurm.conftest import cluster  # noqa: F401 (a fixture)
from tests.support.commands import ROOT
from tests.support.container import EXAMPLE_IMAGE


@pytest.fixture(scope="session")
def environment():
    """The folder of an environment with the releases in NVIDIA's image."""
    folder = ROOT / ".cache/image"
    assert (folder / "installed").exists(), "run these tests with `make test-image`, which builds their environment"
    return folder


@pytest.fixture(scope="session")
def image(cluster, environment):  # noqa: F811
    """The name of a container image with that environment."""
    variables = {"PYTHONPATH": "/opt/site", "OURS": "the image's", "THEIRS": "the image's"}
    top = cluster.containers.add_image(EXAMPLE_IMAGE, environment, variables)
    (site := top / "opt/site").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("witness.py"), site / "sitecustomize.py")
    return EXAMPLE_IMAGE
