"""Puts a rehearsal on the emulated GPU. Saved jobs name the two public functions."""

import functools
from typing import Any

from nemo.collections.llm.gpt.model.base import default_layer_spec

from nemo_overlap.emulator import te_import
from nemo_overlap.emulator.device import Board
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.rehearsal import cpu_device, gloo
from nemo_overlap.rehearsal.emulated_spec import emulated_layer_spec

# A Hopper, with room for any rehearsal and as many of them as it asks for.
_BOARD = Board("emulated", capability=(9, 0), memory_bytes=2**40, count=1024)


def emulated_layers(seed: int | None, own: Any = default_layer_spec) -> Any:
    """Returns the model's `transformer_layer_spec`. Without a seed, that is its `own`."""
    _install()  # Fiddle builds this before the model's config, which looks for Transformer Engine
    return own if seed is None else functools.partial(emulated_layer_spec, seed=seed)


def emulated_accelerator() -> str:
    """Returns the trainer's `accelerator`. Fiddle builds this before the trainer, which looks for a GPU."""
    _install()
    return "gpu"


@functools.cache
def _install() -> None:
    if not te_import.is_intercepted():
        message = (
            "emulate=True must be set up before NeMo is imported, which the boot stage does. Use the `nemo` command, "
            "or experiment.add(recipe, plugins=[PerfEnvPlugin()]), or start the script through `nemo-overlap exec`."
        )
        raise JobError(error("plugin-missing", message))
    from nemo_overlap.emulator import gpu  # it needs Transformer Engine

    gpu.install(_BOARD, computes=True)
    gloo.install()
    cpu_device.count_communication()
