"""As a rank's sitecustomize: writes down what the rank had imported when it ended."""

import atexit
import json
import os
import sys
from pathlib import Path

MODULES = ("nemo", "nemo_run", "megatron.core", "nemo_overlap")


@atexit.register
def _write():
    if all(name in sys.modules for name in MODULES):
        seen = {name: [sys.modules[name].__version__, sys.modules[name].__file__] for name in MODULES}
        Path(__file__).with_name(f"rank-{os.environ['SLURM_PROCID']}.json").write_text(json.dumps(seen))
