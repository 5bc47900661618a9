"""Whether a trial learned what the default learns."""

from typing import NamedTuple

from nemo_overlap.plan.records.tuning import Trial


class Tolerance(NamedTuple):
    loss: float
    grad_norm: float  # on random tokens the loss hardly shows a wrong gradient, and its norm does


# Allowances, not measurements. Ranks that hold the same weights differ by rounding. On GPUs another sharding draws
# other initial weights, and agrees only as two seeds do.
SAME_WEIGHTS = Tolerance(loss=0.005, grad_norm=0.05)
OTHER_WEIGHTS = Tolerance(loss=0.02, grad_norm=0.25)


def departure(trial: Trial, reference: Trial, tolerance: Tolerance) -> str | None:
    """Names the first step at which the trial is off. In fp16, a step that overflows has no gradient norm."""
    curves = [
        ("loss", trial.losses, reference.losses, tolerance.loss),
        ("gradient norm", trial.grad_norms, reference.grad_norms, tolerance.grad_norm),
    ]
    for name, own, expected, allowed in curves:
        for step, (value, wanted) in enumerate(zip(own, expected, strict=False), 1):
            if wanted is None:
                continue
            if value is None or abs(value - wanted) > allowed * abs(wanted):
                shown = "not finite" if value is None else f"{value:.5g}"
                return f"At step {step} its {name} was {shown}, and that of trial {reference.number} was {wanted:.5g}."
    return None
