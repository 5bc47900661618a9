"""The boot stage as Python's start-up hook, for the local executor. It hands over to any other sitecustomize."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _step_aside(here: Path) -> None:
    """Child processes inherit the finished environment, and need not boot again."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    rest = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(entry).resolve() != here]
    os.environ["PYTHONPATH"] = os.pathsep.join(rest)


def _boot(here: Path) -> None:
    if importlib.util.find_spec("nemo_overlap") is None:  # the job runs another Python than the one that submitted it
        sys.path.append(str(here.parents[2]))
    from nemo_overlap.node.boot import boot, say, submitted_task
    from nemo_overlap.plan.findings import JobError

    try:
        node = boot(submitted_task(sys.orig_argv))
    except JobError as problem:
        say(f"cannot start the job.\n{problem}")
        os._exit(1)  # Python would report an exception from here, and carry on
    if node.probe is None:
        # A rehearsal. Where these are installed, Megatron would choose their CUDA kernels as it is imported.
        sys.modules.update(dict.fromkeys(("transformer_engine", "apex")))  # type: ignore[arg-type]


def _hand_over() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _here = Path(__file__).resolve().parent
    _step_aside(_here)
    _boot(_here)
    _hand_over()
