"""What the user asked for. Whatever is absent here is the resolver's to choose."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

# tuned: one of our recipes, or with_overlap.
# callback: CommOverlapCallback in place of NeMo's, which keeps NeMo's defaults for TP overlap and the bucket size.
# stock: nothing of ours is in the job, so nothing will be corrected; what would go wrong is an error.
Mode = Literal["tuned", "callback", "stock"]


@dataclass(frozen=True)
class Request:
    layout: dict[str, Any] = field(default_factory=dict)  # by field of Layout
    settings: dict[str, Any] = field(default_factory=dict)  # by argument of the callback
    context: dict[str, Any] = field(default_factory=dict)  # how context parallelism is to run
    env: dict[str, str] = field(default_factory=dict)  # the executor's variables
    layernorm_sm_margin: int | None = 16
    p2p_chunk_size: int | None = None
    strict: bool = False
    mode: Mode = "tuned"

    def with_environment_of(self, other: "Request") -> "Request":
        """The plugin asks for these, and the recipe for the rest."""
        return replace(
            self, env=other.env, layernorm_sm_margin=other.layernorm_sm_margin, p2p_chunk_size=other.p2p_chunk_size
        )
