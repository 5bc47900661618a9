"""Python's start-up hook, which hands over to any other sitecustomize.

It is the boot stage of the local executor, and hides the CUDA libraries from every process of a rehearsal.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

HIDDEN_VARIABLE = "NEMO_OVERLAP_HIDDEN"  # modules that are not to be imported; set once a rehearsal has booted


def _without(here: Path, entries: list[str]) -> list[str]:
    return [entry for entry in entries if Path(entry).resolve() != here]


def _boot(here: Path) -> None:
    # Child processes inherit the finished environment, and need not boot again.
    os.environ["PYTHONPATH"] = os.pathsep.join(_without(here, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if importlib.util.find_spec("nemo_overlap") is None:  # the job runs another Python than the one that submitted it
        sys.path.append(str(here.parents[2]))
    from nemo_overlap.node.boot import boot, say, submitted_task
    from nemo_overlap.plan.findings import JobError

    try:
        boot(submitted_task(sys.orig_argv))
    except JobError as problem:
        say(f"cannot start the job.\n{problem}")
        os._exit(1)  # Python would report an exception from here, and carry on


def _hand_over() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _here = Path(__file__).resolve().parent
    sys.path[:] = _without(_here, sys.path)
    if HIDDEN_VARIABLE not in os.environ:
        _boot(_here)
    sys.modules.update(dict.fromkeys(os.environ.get(HIDDEN_VARIABLE, "").split()))  # type: ignore[arg-type]
    _hand_over()
