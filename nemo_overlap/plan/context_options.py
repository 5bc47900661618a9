"""From the user's keys to the contexts that can run and are nearest to them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_overlap.plan.context_topology import Context
from nemo_overlap.plan.estimate.context_choice import auto_degrees, fastest, near_degrees, ulysses_degrees
from nemo_overlap.plan.hardware import Gpu
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout

Corrections = list[tuple[str, str]]  # a finding's code and message


class Wish(NamedTuple):
    algorithm: str = "auto"
    ulysses: int | None = None
    window: int | None = None
    twin_groups: bool = False

    @property
    def double_ring(self) -> bool:
        return self.algorithm == "double_ring" or (self.window or 1) > 1

    @property
    def needs_own_attention(self) -> bool:
        return self.double_ring or self.twin_groups

    @property
    def beyond_one_ring(self) -> bool:
        return self.algorithm not in ("auto", "ring") or (self.ulysses or 1) > 1 or self.needs_own_attention

    def allows(self, context: Context) -> bool:
        """Whether its all-to-all is of the size that was asked for."""
        return self.ulysses in (None, context.ulysses) and _suits(self.algorithm, context.ulysses, context.size)

    def __str__(self) -> str:
        values = (None if self.algorithm == "auto" else self.algorithm, *self[1:])
        return " ".join(f"{key}={value}" for key, value in zip(Context().values(), values, strict=True) if value)


def wish_of(keys: Mapping[str, Any]) -> Wish:
    twin_groups = bool(keys.get("cp_send_recv_overlap"))
    return Wish(keys.get("cp_algorithm") or "auto", keys.get("ulysses"), keys.get("cp_window"), twin_groups)


def options_for(wish: Wish, job: Job, gpu: Gpu, layout: Layout) -> tuple[list[Context], Corrections]:
    """At least one context, and how they all depart from the wish."""
    corrections: Corrections = []
    options = [Context(layout.cp, size) for size in _degrees(wish, job, gpu, layout, corrections)]
    if wish.double_ring:
        options = _double_rings(wish, options, corrections)
    if not wish.twin_groups:
        return options, corrections
    if rings := [option for option in options if option.ring > 1]:
        return [Context(o.size, o.ulysses, o.window, twin_groups=True, own_attention=True) for o in rings], corrections
    message = "cp_send_recv_overlap=True is turned off: Ulysses alone has no ring. Drop it, or use ring or hybrid."
    return options, [*corrections, ("cp-twin-groups", message)]


def granted_context(wish: Wish, job: Job, gpu: Gpu, layout: Layout) -> Context | None:
    """None where this layout cannot run as wished."""
    if layout.cp == 1:
        return None if wish.beyond_one_ring else Context()
    options, corrections = options_for(wish, job, gpu, layout)
    return None if corrections else fastest(job, gpu, layout, options)


def _suits(algorithm: str, ulysses: int, cp: int) -> bool:
    suits = {"ring": ulysses == 1, "ulysses": ulysses == cp, "hybrid": 1 < ulysses < cp, "double_ring": ulysses < cp}
    return suits.get(algorithm, True)


def _degrees(wish: Wish, job: Job, gpu: Gpu, layout: Layout, corrections: Corrections) -> list[int]:
    cp, algorithm = layout.cp, wish.algorithm
    possible = ulysses_degrees(job, layout)
    suitable = [size for size in possible if _suits(algorithm, size, cp)]
    if wish.ulysses in suitable:
        return [wish.ulysses]
    rule = (
        f"The all-to-all's size must divide CP {cp}, and TP {layout.tp} x that size the {job.model.kv_heads} KV "
        f"groups, which leaves {_listed(possible)}. A ring takes 1, Ulysses all of CP, and a hybrid a size in between."
    )
    if not suitable:
        message = f"cp_algorithm={algorithm} cannot run, so auto chooses. {rule} Change tp or cp."
        corrections.append(("cp-ulysses", message))
    elif wish.ulysses:
        message = f"ulysses={wish.ulysses} is replaced. {rule} With cp_algorithm={algorithm}, choose from"
        corrections.append(("cp-ulysses", f"{message} {_listed(suitable)}."))
    if suitable and algorithm in ("ring", "ulysses", "hybrid"):
        return near_degrees(job, gpu, layout, suitable) or suitable[:1]
    return [1] if wish.double_ring else auto_degrees(job, gpu, layout)


def _double_rings(wish: Wish, options: list[Context], corrections: Corrections) -> list[Context]:
    doubled = [
        Context(option.size, option.ulysses, window, own_attention=True)
        for option in options
        for window in range(2, option.ring // 2 + 1)
        if option.ring % window == 0
    ]
    if asked := [option for option in doubled if wish.window in (None, option.window)]:
        return asked
    rule = f"A window must divide the ring's length, {options[0].ring}, and lie between 1 and that length."
    if doubled:
        way_out = f"Choose from {_listed(sorted({option.window for option in doubled}))}."
        corrections.append(("cp-window", f"cp_window={wish.window} is replaced. {rule} {way_out}"))
    else:
        corrections.append(("cp-window", f"The double ring is turned off. {rule} Raise cp, or lower ulysses."))
    return doubled or options


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
