"""The same plans and recipes on Megatron-Bridge. docs/bridge.md describes it.

The two names load on first use, because `python -m nemo_overlap.bridge` must boot before torch is imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_overlap.bridge.adopt import check, with_overlap

__all__ = ["check", "with_overlap"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.adopt"), name)
