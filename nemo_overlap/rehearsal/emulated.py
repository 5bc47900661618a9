"""Puts a rehearsal on the emulated GPU."""

import functools

from nemo_overlap.emulator import te_import
from nemo_overlap.emulator.device import Board
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.rehearsal import checkpoints, stand_in

# A Hopper, with room for any rehearsal and as many of them as it asks for.
_BOARD = Board("emulated", capability=(9, 0), memory_bytes=2**40, count=1024)


def emulated_accelerator() -> str:
    """Emulates a GPU in this process, and returns the trainer's `accelerator`. Saved jobs name this function."""
    if not te_import.is_intercepted():
        message = (
            "emulate=True must be set up before NeMo is imported, which the boot stage does. Use the `nemo` command, "
            "or experiment.add(recipe, plugins=[PerfEnvPlugin()]), or start the script through `nemo-overlap exec`."
        )
        raise JobError(error("plugin-missing", message))
    _install()
    return "gpu"


@functools.cache
def _install() -> None:
    from nemo_overlap.emulator import gpu  # it needs Transformer Engine

    gpu.install(_BOARD, computes=True)
    checkpoints.fork_the_queue()
    stand_in.count_communication()
