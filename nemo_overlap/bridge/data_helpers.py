"""Lets Bridge start on a Megatron that was installed from its wheel."""

from pathlib import Path

from megatron.bridge.training import initialize
from megatron.core import datasets


def use_prebuilt_helpers() -> None:
    """The wheel has the data helpers built, and no Makefile. Bridge runs make regardless, and then exits."""
    if not Path(datasets.__file__).with_name("Makefile").exists():
        initialize.compile_helpers = lambda: None
