"""How long a run trains, and at which rates."""

from dataclasses import dataclass
from typing import Literal, get_args

from nemo_overlap.plan.parsing.values import choice, count, non_negative, positive, token_count
from nemo_overlap.plan.records.setting import Setting, Target, declares_settings, setting

Shape = Literal["cosine", "wsd", "constant"]
MAX_STEPS = 2**31
VALIDATION_INTERVAL = 2000  # as in NeMo's recipes


@declares_settings
@dataclass(frozen=True)
class Schedule:
    """In a plan, None stands for what the recipe does not state in these terms, such as with a scheduler of its own."""

    tokens: Setting[int | None] = setting(
        None, token_count, kept="mathematics", doc="Tokens to train on, such as `200B`, in place of `max_steps`"
    )
    max_steps: Setting[int | None] = setting(
        None,
        count(1, MAX_STEPS),
        to=("trainer",),
        kept="mathematics",
        doc="Steps to train",
        when_unset="50 on synthetic data, 10,000 on real",
    )
    lr: Setting[float | None] = setting(
        None, positive, to=("optimizer",), kept="mathematics", doc="The peak learning rate", when_unset="The recipe's"
    )
    min_lr: Setting[float | None] = setting(
        None,
        non_negative,
        to=("scheduler",),
        kept="mathematics",
        doc="The rate at the end of the run",
        when_unset="A tenth of `lr`",
    )
    warmup_steps: Setting[int | None] = setting(
        None,
        count(0, 2**31),
        to=("scheduler",),
        kept="mathematics",
        doc="Steps in which the rate rises to `lr`",
        when_unset="A tenth of the run, and at most 2,000",
    )
    lr_schedule: Setting[Shape | None] = setting(
        "cosine",
        choice(*get_args(Shape)),
        kept="mathematics",
        doc="After the warm-up: `cosine`, `constant`, or `wsd`, which holds `lr` and decays in the last tenth",
    )
    weight_decay: Setting[float | None] = setting(
        0.1, non_negative, to=("optimizer",), kept="mathematics", doc="Adam's decoupled weight decay"
    )
    validate_every: Setting[int | None] = setting(
        None,
        count(0, 2**31),
        to=(Target("trainer", "val_check_interval"), Target("trainer", "limit_val_batches")),
        doc="Steps between validations; 0 for none",
        when_unset="2,000 on real data, and none on synthetic data or in a rehearsal",
    )
