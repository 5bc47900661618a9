"""Python's start-up hook, which hands over to any other sitecustomize.

It is the boot stage of the local executor, binds the ranks that torchrun starts, and gives every process of a
rehearsal its CUDA libraries: none, or the emulator's.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _without(here: Path, entries: list[str]) -> list[str]:
    return [entry for entry in entries if Path(entry).resolve() != here]


def _make_importable(here: Path) -> None:
    if importlib.util.find_spec("nemo_overlap") is None:  # the job runs another Python than the one that submitted it
        sys.path.append(str(here.parents[2]))


def _emulate(te_source: str) -> None:
    from nemo_overlap.emulator.te_import import intercept

    intercept(Path(te_source))


def _spare_the_children(here: Path) -> None:
    """Takes the hook off PYTHONPATH. Child processes inherit the finished environment and the binding."""
    os.environ["PYTHONPATH"] = os.pathsep.join(_without(here, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def _bind_if_rank(here: Path) -> None:
    from nemo_overlap.node import binding

    if binding.started_by_torchrun():
        from nemo_overlap.node.boot import say_of_this_node

        _spare_the_children(here)
        say_of_this_node(binding.bind_launched_rank())


def _boot(here: Path) -> None:
    _spare_the_children(here)
    from nemo_overlap.node.boot import boot, say, submitted_task
    from nemo_overlap.plan.findings import JobError
    from nemo_overlap.status.closing import close_at_exit

    try:
        task = submitted_task(sys.orig_argv)
        boot(task)
    except JobError as problem:
        say(f"cannot start the job.\n{problem}")
        os._exit(1)  # Python would report an exception from here, and carry on
    close_at_exit(task)


def _hand_over() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = _without(here, sys.path)
    _make_importable(here)
    from nemo_overlap.node.python_startup import EMULATED_VARIABLE, HIDDEN_VARIABLE, NEAREST_VARIABLE

    if os.environ.get(NEAREST_VARIABLE):
        _bind_if_rank(here)
    elif HIDDEN_VARIABLE not in os.environ:
        _boot(here)
    for hidden in os.environ.get(HIDDEN_VARIABLE, "").split():
        sys.modules[hidden] = None  # type: ignore[assignment]
    if EMULATED_VARIABLE in os.environ:
        _emulate(os.environ[EMULATED_VARIABLE])
    _hand_over()


if __name__ == "sitecustomize":
    _start()
