import pytest

from tests.slurm.conftest import cluster  # noqa: F401 (a fixture)
from tests.support.commands import ROOT


@pytest.fixture(scope="session")
def image():
    """The folder of an environment with the releases in NVIDIA's image."""
    folder = ROOT / ".cache/image"
    assert (folder / "installed").exists(), "run these tests with `make test-image`, which builds their environment"
    return folder
