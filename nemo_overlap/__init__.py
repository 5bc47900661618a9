"""Communication overlap for NeMo, resolved on the compute node.

docs/reference.md states the public interface. The names here load on first use, because the boot stage imports this
package and must run before torch does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_overlap.graph.adopt import with_overlap
    from nemo_overlap.graph.check import check
    from nemo_overlap.plan.findings import JobError
    from nemo_overlap.plugins.perf_env import PerfEnvPlugin
    from nemo_overlap.preflighting.api import preflight
    from nemo_overlap.training.callback import CommOverlapCallback
    from nemo_overlap.tuning.api import tune

__version__ = "0.1.0"
__all__ = ["CommOverlapCallback", "JobError", "PerfEnvPlugin", "check", "preflight", "tune", "with_overlap"]

_HOMES = {
    "CommOverlapCallback": "training.callback",
    "JobError": "plan.findings",
    "PerfEnvPlugin": "plugins.perf_env",
    "check": "graph.check",
    "preflight": "preflighting.api",
    "tune": "tuning.api",
    "with_overlap": "graph.adopt",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
