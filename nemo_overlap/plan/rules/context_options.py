"""From what is asked of context parallelism to the nearest algorithms that can run."""

from dataclasses import replace

from nemo_overlap.plan.estimate.context_choice import auto_degrees, fastest, near_degrees, ulysses_degrees
from nemo_overlap.plan.records.context_parallel import Algorithm, ContextParallelPlan, ContextParallelRequest
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout

Options = list[ContextParallelPlan]
Corrections = list[tuple[str, str]]  # a finding's code and message


def allows(asked: ContextParallelRequest, context: ContextParallelPlan) -> bool:
    """Tells whether the all-to-all of `context` is of the size that was asked for."""
    return asked.ulysses in (None, context.ulysses) and _suits(asked.cp_algorithm, context.ulysses, context.size)


def options_for(asked: ContextParallelRequest, job: Job, gpu: Gpu, layout: Layout) -> tuple[Options, Corrections]:
    """Returns at least one option, and how they all depart from the request."""
    corrections: Corrections = []
    options = [ContextParallelPlan(layout.cp, size) for size in _degrees(asked, job, gpu, layout, corrections)]
    if asked.double_ring:
        options = _double_rings(asked.cp_window, options, corrections)
    if not asked.cp_send_recv_overlap:
        return options, corrections
    if rings := [option for option in options if option.ring > 1]:
        return [replace(ring, send_recv_groups=True, own_attention=True) for ring in rings], corrections
    message = "cp_send_recv_overlap=True is turned off: Ulysses alone has no ring. Drop it, or use ring or hybrid."
    return options, [*corrections, ("cp-twin-groups", message)]


def granted_context(asked: ContextParallelRequest, job: Job, gpu: Gpu, layout: Layout) -> ContextParallelPlan | None:
    """Returns the fastest option, or None where this layout cannot run as asked."""
    if layout.cp == 1:
        return None if asked.beyond_one_ring else ContextParallelPlan()
    options, corrections = options_for(asked, job, gpu, layout)
    return None if corrections else fastest(job, gpu, layout, options)


def _suits(algorithm: Algorithm, ulysses: int, cp: int) -> bool:
    suits: dict[Algorithm, bool] = {
        "auto": True,
        "ring": ulysses == 1,
        "ulysses": ulysses == cp,
        "hybrid": 1 < ulysses < cp,
        "double_ring": ulysses < cp,
    }
    return suits[algorithm]


def _degrees(asked: ContextParallelRequest, job: Job, gpu: Gpu, layout: Layout, corrections: Corrections) -> list[int]:
    cp, algorithm = layout.cp, asked.cp_algorithm
    possible = ulysses_degrees(job, layout)
    suitable = [size for size in possible if _suits(algorithm, size, cp)]
    if asked.ulysses in suitable:
        return [asked.ulysses]
    rule = (
        f"The all-to-all's size must divide CP {cp}, and TP {layout.tp} x that size the {job.model.kv_heads} KV "
        f"groups, which leaves {_listed(possible)}. A ring takes 1, Ulysses all of CP, and a hybrid a size in between."
    )
    if not suitable:
        message = f"cp_algorithm={algorithm} cannot run, so auto chooses. {rule} Change tp or cp."
        corrections.append(("cp-ulysses", message))
    elif asked.ulysses:
        message = f"ulysses={asked.ulysses} is replaced. {rule} With cp_algorithm={algorithm}, choose from"
        corrections.append(("cp-ulysses", f"{message} {_listed(suitable)}."))
    if suitable and algorithm != "auto" and algorithm != "double_ring":
        return near_degrees(job, gpu, layout, suitable) or suitable[:1]
    return [1] if asked.double_ring else auto_degrees(job, gpu, layout)


def _double_rings(asked_window: int | None, options: Options, corrections: Corrections) -> Options:
    doubled = [
        ContextParallelPlan(option.size, option.ulysses, window, own_attention=True)
        for option in options
        for window in range(2, option.ring // 2 + 1)
        if option.ring % window == 0
    ]
    if asked := [option for option in doubled if asked_window in (None, option.window)]:
        return asked
    rule = f"A window must divide the ring's length, {options[0].ring}, and lie between 1 and that length."
    if doubled:
        way_out = f"Choose from {_listed(sorted({option.window for option in doubled}))}."
        corrections.append(("cp-window", f"cp_window={asked_window} is replaced. {rule} {way_out}"))
    else:
        corrections.append(("cp-window", f"The double ring is turned off. {rule} Raise cp, or lower ulysses."))
    return doubled or options


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
