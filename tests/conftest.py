import os
import time
from pathlib import Path

import pytest

from nemo_overlap.plan.rules.variables import MANAGED
from tests.support.driver import Driver

# The modules of each of these folders share one costly fixture: a Slurm cluster, or a process that has imported NeMo.
# The emulator's tests start up to eight ranks, and two of them at once would starve each other.
SHARE_A_WORKER = ("tests/slurm", "tests/preflight", "tests/emulator")
# The slowest modules, which `make test-long` runs. CI runs as many of them as it has the time for.
LONG = (
    *("tests/emulator/test_training.py", "tests/emulator/test_huggingface.py::test_each_family"),
    *(f"tests/rehearsal/test_{name}.py" for name in ("checkpoints", "context", "data_order", "real_runs")),
    *(f"tests/rehearsal/test_{name}.py" for name in ("levers", "resharding", "steering")),
    *(f"tests/preflight/test_{name}.py" for name in ("changes", "faults", "interfaces", "stock_recipes", "trials")),
    *(f"tests/slurm/test_{name}.py" for name in ("compare_example", "requeue", "status", "tuning")),
    *("tests/status/test_real_failures.py", "tests/graph/test_with_overlap.py::test_a_stock_recipe"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Makes a group of each module, and puts the long ones first, so that the workers end together."""
    for item in items:
        module = item.nodeid.partition("::")[0]
        group = next((folder for folder in SHARE_A_WORKER if module.startswith(folder)), module)
        item.add_marker(pytest.mark.xdist_group(group))
        if item.nodeid.startswith(LONG):
            item.add_marker(pytest.mark.long)
    long_modules = {item.path for item in items if item.get_closest_marker("ranks")}
    items.sort(key=lambda item: item.path not in long_modules)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > float(os.environ.get("START_NO_TEST_AFTER", "inf")):
        pytest.skip("CI is out of time. Run: make test-long")


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    """Nothing is written to the developer's home, and nothing is inherited from their shell."""
    os.environ["NEMORUN_HOME"] = str(tmp_path_factory.mktemp("nemo_run"))
    for name in (*MANAGED, *(name for name in os.environ if name.startswith("SLURM_"))):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _without_an_earlier_plan():
    """A test that stands for a compute node sets the plan's variables in this process."""
    yield
    for name in MANAGED:
        os.environ.pop(name, None)


@pytest.fixture
def nemorun_home(tmp_path, monkeypatch):
    """For a test that runs an Experiment in this process."""
    monkeypatch.setattr("nemo_run.config._NEMORUN_HOME", str(tmp_path / "home"))
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr("sys.stdin", nothing)  # NeMo-Run forwards it to tar and sbatch, which pytest forbids
        yield tmp_path / "home"


@pytest.fixture
def output(capfd, monkeypatch):
    """Returns what has been printed, by forked ranks too. NeMo's logger holds on to streams that pytest cannot see."""
    monkeypatch.setattr("nemo.utils.logging.warning", lambda message, *_, **__: print(message, flush=True))
    return lambda: "".join(capfd.readouterr())


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"))
