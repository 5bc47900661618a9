"""What the boot stage and the job's first imports do for an emulated rehearsal. Only for `emulated.py`'s server."""

from importlib import import_module

from nemo_overlap.emulator.te_import import intercept
from nemo_overlap.emulator.te_source import find_source

intercept(find_source())
for module in ("tests.support.training", "nemo_overlap.graph.rehearsal_model", "nemo_overlap.emulator.gpu"):
    import_module(module)
