"""Replaces a module's names, also where the training libraries have imported them already."""

import sys
from collections.abc import Mapping
from typing import Any

_LIBRARIES = ("megatron.", "transformer_engine.", "nemo.lightning.")


def replace_names(module: Any, replacements: Mapping[str, Any]) -> None:
    originals = {name: getattr(module, name, None) for name in replacements}
    by_identity = {id(original): replacements[name] for name, original in originals.items() if callable(original)}
    vars(module).update(replacements)
    for module_name, importer in list(sys.modules.items()):
        if module_name.startswith(_LIBRARIES) and importer is not None:
            names = vars(importer)
            names.update({name: by_identity[id(value)] for name, value in names.items() if id(value) in by_identity})
