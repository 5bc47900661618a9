"""As the image's sitecustomize: writes down, in the job's folder, what a rank had imported when it ended."""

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
        Path(f"/nemo_run/rank-{os.environ['RANK']}.json").write_text(json.dumps(seen | {"env": dict(os.environ)}))
