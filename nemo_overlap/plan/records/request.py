"""What is asked for. Whatever is absent here is the resolver's to choose."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of

# tuned: one of our recipes, or with_overlap.
# callback: CommOverlapCallback in place of the framework's own.
# stock: nothing of ours is in the job.
Mode = Literal["tuned", "callback", "stock"]


@dataclass(frozen=True)
class Request:
    pins: Pins = field(default_factory=Pins)
    mode: Mode = "tuned"
    env: dict[str, str] = field(default_factory=dict)  # the executor's variables
    layernorm_sm_margin: int | None = 16
    p2p_chunk_size: int | None = None
    measured: dict[str, Any] | None = (
        None  # of a trial or a tuned file: its `keys`, its `env` and the `reason` for them
    )

    @property
    def corrects(self) -> bool:
        """Whether our callback is there to turn off or repair what would go wrong. Otherwise that is an error."""
        return self.mode != "stock"

    @property
    def tunes(self) -> bool:
        """Whether the defaults are ours. Otherwise they stay the framework's."""
        return self.mode == "tuned"

    @property
    def strict(self) -> bool:
        return self.pins[RunOptions.strict]

    @cached_property
    def layout(self) -> Pins:
        return self.pins.only(settings_of(Layout))

    @cached_property
    def context_parallel(self) -> ContextParallelRequest:
        return self.pins.laid_over(ContextParallelRequest())

    def with_pins(self, winning: Pins) -> "Request":
        return replace(self, pins=self.pins | winning)

    def with_fallbacks(self, yielding: Pins) -> "Request":
        """Returns a copy that has these pins too, where it has none of its own."""
        return replace(self, pins=yielding | self.pins)

    def with_environment_of(self, other: "Request") -> "Request":
        """Returns a copy with what the plugin or the tuner asks for in `other`. The recipe asks for the rest."""
        return replace(
            self,
            env=other.env,
            layernorm_sm_margin=other.layernorm_sm_margin,
            p2p_chunk_size=other.p2p_chunk_size,
            measured=other.measured,
        )
