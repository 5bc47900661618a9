import os
import tempfile

import pytest

from tests.support.slurm import Cluster, why_unavailable


@pytest.fixture(scope="session")
def cluster(driver):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The Slurm tests cannot run: {reason}")
    with tempfile.TemporaryDirectory(prefix="slurm") as home:  # short, because it holds sockets
        started = Cluster(home, driver)
        yield started
        started.stop()
