"""Context parallelism: what is asked for, and who exchanges with whom, as positions within one CP group."""

from dataclasses import dataclass
from math import gcd, lcm
from typing import Any, Literal, get_args

from nemo_overlap.plan.parsing.values import boolean, choice
from nemo_overlap.plan.records.job import SIZE
from nemo_overlap.plan.records.setting import Setting, declares_settings, setting, settings_of

Algorithm = Literal["auto", "ring", "ulysses", "hybrid", "double_ring"]
Groups = list[list[int]]


@declares_settings
@dataclass(frozen=True)
class ContextParallelRequest:
    cp_algorithm: Setting[Algorithm] = setting(
        "auto", choice(*get_args(Algorithm)), callback=True, doc="`auto`, `ring`, `ulysses`, `hybrid` or `double_ring`"
    )
    ulysses: Setting[int | None] = setting(
        None, SIZE, callback=True, doc="Ranks in each all-to-all", when_unset="By the algorithm"
    )
    cp_window: Setting[int | None] = setting(
        None, SIZE, callback=True, doc="Ranks in each window of a double ring", when_unset="By the algorithm"
    )
    cp_send_recv_overlap: Setting[bool] = setting(
        False, boolean, callback=True, doc="A ring sends on one process group while it receives on another"
    )

    @property
    def double_ring(self) -> bool:
        return self.cp_algorithm == "double_ring" or (self.cp_window or 1) > 1

    @property
    def needs_own_attention(self) -> bool:
        return self.double_ring or self.cp_send_recv_overlap

    @property
    def beyond_one_ring(self) -> bool:
        all_to_all = self.cp_algorithm == "ulysses" or self.cp_algorithm == "hybrid" or (self.ulysses or 1) > 1
        return all_to_all or self.needs_own_attention

    def __str__(self) -> str:
        asked = [each for each in settings_of(ContextParallelRequest) if each.of(self) != each.default]
        return " ".join(f"{each.name}={each.of(self)}" for each in asked)


@dataclass(frozen=True)
class ContextParallelPlan:
    """All-to-all among `ulysses` neighbours trades sequence for heads; a ring then joins the ranks with equal heads."""

    size: int = 1  # CP
    ulysses: int = 1
    window: int = 1  # above 1, each ring is a double ring with windows of so many members
    send_recv_groups: bool = False  # each ring has a second process group, so that sends and receives overlap
    own_attention: bool = False  # ours in place of Transformer Engine's
    all_gather: bool = False  # TE gathers all keys and values in place of a ring, because the model's config says so

    @property
    def ring(self) -> int:
        return max(1, self.size // self.ulysses)

    @property
    def hierarchical(self) -> bool:
        return self.ulysses > 1 and self.ring > 1

    @property
    def algorithm(self) -> Algorithm | Literal["all_gather"]:
        if self.window > 1:
            return "double_ring"
        if self.ulysses > 1:
            return "hybrid" if self.hierarchical else "ulysses"
        return "all_gather" if self.all_gather else "ring"

    @property
    def comm_type(self) -> str:
        """Returns Megatron's `cp_comm_type`."""
        if self.ulysses > 1:
            return "a2a+p2p" if self.hierarchical else "a2a"
        return "all_gather" if self.all_gather else "p2p"

    def ulysses_groups(self) -> Groups:
        return _runs(list(range(self.size)), self.ulysses) if self.ulysses > 1 else []

    def rings(self) -> Groups:
        return [list(range(first, self.size, self.ulysses)) for first in range(self.ulysses)] if self.ring > 1 else []

    def windows(self) -> Groups:
        return [window for ring in self._double_rings() for window in _runs(ring, self.window)]

    def kv_paths(self) -> Groups:
        """Returns the paths of keys and values, which enter each window at the same offset."""
        return [ring[offset :: self.window] for ring in self._double_rings() for offset in range(self.window)]

    def dkv_paths(self) -> Groups:
        """Returns the paths of their gradients, which enter each window one offset further on."""
        width, count = self.window, self.ring // self.window
        return [
            [ring[hop % count * width + (offset + hop) % width] for hop in range(lcm(count, width))]
            for ring in self._double_rings()
            for offset in range(gcd(count, width))
        ]

    def _double_rings(self) -> Groups:
        return self.rings() if self.window > 1 else []

    def values(self) -> dict[str, Any]:
        """Returns what is in force, by the name of the key that asks for it."""
        return {
            ContextParallelRequest.cp_algorithm.name: self.algorithm if self.size > 1 else None,
            ContextParallelRequest.ulysses.name: self.ulysses,
            ContextParallelRequest.cp_window.name: self.window if self.window > 1 else None,
            ContextParallelRequest.cp_send_recv_overlap.name: self.send_recv_groups,
        }

    def to_dict(self) -> dict[str, Any]:
        attention = "nemo_overlap" if self.own_attention else "transformer_engine"
        return {
            "ulysses": self.ulysses_groups(),
            "ring": self.rings(),
            "window": self.windows(),
            "kv": self.kv_paths(),
            "dkv": self.dkv_paths(),
            **({"algorithm": self.algorithm, "attention": attention} if self.size > 1 else {}),
        }


def cp_ranks(gpus: int, tp: int, cp: int) -> Groups:
    """Returns the ranks of every CP group. Both of NeMo's rank orders begin with TP and CP, so they agree on these."""
    blocks = _runs(list(range(gpus)), tp * cp)
    return [block[first::tp] for block in blocks for first in range(tp)]


def _runs(members: list[int], length: int) -> Groups:
    return [members[start : start + length] for start in range(0, len(members), length)]
