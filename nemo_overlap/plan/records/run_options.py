"""The keys that shape the recipe's graph or its launch. Those that a rule reads are fields of `Job`."""

from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.parsing.values import boolean, count, spans, text
from nemo_overlap.plan.records.setting import Setting, declares_settings, setting
from nemo_overlap.plan.records.tuned_file import read_for_a_job


def _project(value: Any) -> str:
    name = text(value)
    if len(name) > 128 or set(name) & set("/\\#?%:"):
        raise ValueError("must be at most 128 characters, without / \\ # ? % or a colon. WANDB_ENTITY names the team")
    return name


@declares_settings
@dataclass(frozen=True)
class RunOptions:
    name: Setting[str | None] = setting(None, text, doc="The run's name", when_unset="The recipe's name")
    dir: Setting[str | None] = setting(None, text, doc="The run lives in the folder `dir/name`")
    seed: Setting[int] = setting(1234, count(1, 2**31), kept="mathematics", doc="Seeds the weights and the data")
    data_path: Setting[str | None] = setting(
        None, text, kept="mathematics", doc="A Megatron dataset, or a blend file", when_unset="Synthetic tokens"
    )
    tokenizer: Setting[str | None] = setting(
        None, text, kept="mathematics", doc="A Hugging Face name or folder, or a SentencePiece `.model` file"
    )
    restore_from: Setting[str | None] = setting(None, text, doc="A checkpoint whose weights the run starts from")
    save_every: Setting[int | None] = setting(
        None, count(1, 2**31), doc="Steps between checkpoints", when_unset="Every 15 minutes, on real data"
    )
    keep_last: Setting[int] = setting(
        3, count(1, 2**31), kept="retention", doc="How many of the newest checkpoints are kept"
    )
    keep_every: Setting[int | None] = setting(
        None,
        count(1, 2**31),
        kept="retention",
        doc="Steps between milestones, which are checkpoints that are never deleted",
    )
    resume_step: Setting[int | None] = setting(
        None, count(1, 2**31), doc="Go back to the checkpoint of this step", when_unset="The newest"
    )
    wandb_project: Setting[str | None] = setting(None, _project, doc="Log to this project of Weights & Biases")
    save_lead_s: Setting[int | None] = setting(
        None,
        count(0, 86_400),
        doc="Saving starts this many seconds before Slurm's time limit",
        when_unset="By the model's size",
    )
    step_timeout_s: Setting[int | None] = setting(
        None, count(1, 86_400), doc="Seconds that a collective may wait once training runs"
    )
    token_dropping: Setting[bool] = setting(
        False,
        boolean,
        kept="mathematics",
        doc="Experts drop tokens beyond a capacity of 1.0. It changes the training, and allows CUDA graphs",
    )
    sharp: Setting[bool] = setting(
        False, boolean, doc='In-network reduction. Also set the executor\'s `network="sharp"`'
    )
    numa_binding: Setting[bool] = setting(True, boolean, doc="Bind each rank to the CPUs and memory nearest its GPU")
    profile_steps: Setting[str | None] = setting(None, spans, doc="Steps to trace with the profiler, such as `5-7`")
    profile_ranks: Setting[str | None] = setting(
        None, spans, doc="Ranks to trace, such as `0+8`", when_unset="Up to eight, spread evenly"
    )
    tuned: Setting[dict[str, Any] | None] = setting(
        None, read_for_a_job, doc="A file from `nemo-overlap tune`. The node takes the result for its GPU and size"
    )
    strict: Setting[bool] = setting(
        False, boolean, callback=True, doc="A request that would be turned off with a warning is an error"
    )
