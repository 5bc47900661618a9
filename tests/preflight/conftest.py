import nemo_run as run
import pytest

from nemo_overlap.preflighting.submit import submit
from nemo_overlap.preflighting.worker import Worker


@pytest.fixture(scope="session")
def worker():
    with Worker() as started:
        yield started


@pytest.fixture
def preflight(worker):
    """As `nemo_overlap.preflight`, but all tests share one import of NeMo. Takes (class, *arguments) callbacks."""

    def run_it(recipe, *callbacks, gpu=None, stages=()):
        recipe.trainer.callbacks += [run.Config(*callback) for callback in callbacks]
        return worker.run(submit(recipe, gpu, {}), stages)

    return run_it
