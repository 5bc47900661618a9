"""Bridge as a rehearsal imports it: without Transformer Engine."""

import os

from nemo_overlap.bridge.without_gpu_packages import import_bridge
from tests.slurm.conftest import cluster  # noqa: F401 (a fixture)

os.environ["OMP_NUM_THREADS"] = "1"  # the ranks are forks of this process
import_bridge()
