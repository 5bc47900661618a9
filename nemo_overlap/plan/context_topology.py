"""Who exchanges with whom under context parallelism, as positions within one CP group."""

from dataclasses import dataclass
from math import gcd, lcm
from typing import Any

Groups = list[list[int]]


@dataclass(frozen=True)
class Context:
    """All-to-all among `ulysses` neighbours trades sequence for heads; a ring then joins the ranks with equal heads."""

    size: int = 1  # CP
    ulysses: int = 1
    window: int = 1  # above 1, each ring is a double ring with windows of so many members
    twin_groups: bool = False
    own_attention: bool = False  # ours in place of Transformer Engine's
    all_gather: bool = False  # TE gathers all keys and values in place of a ring, because the model's config says so

    @property
    def ring(self) -> int:
        return max(1, self.size // self.ulysses)

    @property
    def hierarchical(self) -> bool:
        return self.ulysses > 1 and self.ring > 1

    @property
    def algorithm(self) -> str:
        if self.window > 1:
            return "double_ring"
        if self.ulysses > 1:
            return "hybrid" if self.hierarchical else "ulysses"
        return "all_gather" if self.all_gather else "ring"

    @property
    def comm_type(self) -> str:
        """Megatron's `cp_comm_type`."""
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
        """Keys and values enter the next window at the offset that they entered this one."""
        return [ring[offset :: self.window] for ring in self._double_rings() for offset in range(self.window)]

    def dkv_paths(self) -> Groups:
        """Their gradients leave a window one offset before they entered it, so they move on by one offset too."""
        width, count = self.window, self.ring // self.window
        return [
            [ring[hop % count * width + (offset + hop) % width] for hop in range(lcm(count, width))]
            for ring in self._double_rings()
            for offset in range(gcd(count, width))
        ]

    def _double_rings(self) -> Groups:
        return self.rings() if self.window > 1 else []

    def values(self) -> dict[str, Any]:
        """By the name of the key that sets each."""
        return {
            "cp_algorithm": self.algorithm if self.size > 1 else None,
            "ulysses": self.ulysses,
            "cp_window": self.window if self.window > 1 else None,
            "cp_send_recv_overlap": self.twin_groups,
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
    """The ranks of every CP group. Both of NeMo's rank orders begin with TP and CP, so they agree on these."""
    blocks = _runs(list(range(gpus)), tp * cp)
    return [block[first::tp] for block in blocks for first in range(tp)]


def _runs(members: list[int], length: int) -> Groups:
    return [members[start : start + length] for start in range(0, len(members), length)]
