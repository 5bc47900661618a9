"""What the boot stage tells Python's start-up hook, `site/sitecustomize.py`, in the processes that follow it."""

from pathlib import Path

HOOK_FOLDER = str(Path(__file__).with_name("site"))  # on PYTHONPATH, it installs the hook
HIDDEN_VARIABLE = "NEMO_OVERLAP_HIDDEN"  # modules that are not to be imported; set once a rehearsal has booted
NEAREST_VARIABLE = "NEMO_OVERLAP_NEAREST"  # the CPUs and memory of each GPU, for ranks that a launcher is yet to start
EMULATED_VARIABLE = "NEMO_OVERLAP_EMULATED"  # the folder of Transformer Engine's Python, for an emulated rehearsal
