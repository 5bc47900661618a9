"""Takes the place of torchrun or of NeMo-Run's runner, where a job would go on to need real GPUs.

Every task writes down its environment and CPUs. If asked, the first also loads the recipe, as that runner would.
"""

import json
import os
import sys
import time
from pathlib import Path

folder = Path(os.environ["REPORTS"])
task = os.environ.get("SLURM_PROCID", "0")
seen = {"env": dict(os.environ), "arguments": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0))}
(folder / f"task-{task}.json").write_text(json.dumps(seen))

if (folder / "load-recipe").exists():
    if task == "0":
        try:
            import nemo_run as run
            from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

            import nemo_overlap

            recipe = ZlibJSONSerializer().deserialize(Path(sys.argv[-1]).read_text())
            plain = (bool, int, str, type(None))
            report = {
                name: {key: value for key, value in node.__arguments__.items() if isinstance(value, plain)}
                for name, node in dict(
                    strategy=recipe.trainer.strategy, config=recipe.model.config, data=recipe.data, log=recipe.log
                ).items()
            }
            report |= {"plain": type(recipe) is run.Partial, "package": nemo_overlap.__file__}
            (folder / "recipe.json").write_text(json.dumps(report))
        finally:
            (folder / "load-recipe").unlink()
    while (folder / "load-recipe").exists():  # srun ends a job a minute after its first task
        time.sleep(0.5)
