"""From one of our recipes and its keys to a job for Bridge, without importing it."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nemo_overlap.bridge.architectures import model_fields
from nemo_overlap.command_line import read_env, read_keys, read_recipe
from nemo_overlap.plan.findings import JobError, error, raise_errors
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.recipes import RECIPES
from nemo_overlap.recipes.huggingface import recipe_from_config

MODULE = "nemo_overlap.bridge"
_NEEDS_OUR_ATTENTION = "It needs our attention. Use ring, ulysses or hybrid."
NOT_HONOURED: dict[Setting[Any], str] = {
    Job.emulated: "Use rehearse=True, or `nemo-overlap preflight --bridge`.",
    RunOptions.restore_from: "Set checkpoint.pretrained_checkpoint in a config of your own, and call with_overlap.",
    RunOptions.keep_every: "Bridge keeps only the newest. Raise keep_last, or copy checkpoints out of its folder.",
    RunOptions.resume_step: "Move the later iter_* folders out of the run's folder of checkpoints.",
    RunOptions.tuned: "A tuning measures NeMo. Give its layout and settings as keys.",
    ContextParallelRequest.cp_window: _NEEDS_OUR_ATTENTION,
    ContextParallelRequest.cp_send_recv_overlap: _NEEDS_OUR_ATTENTION,
}
_OF_THE_LAUNCHER = Why("The launcher has started so many.", "derived")


def describe_words(words: Sequence[str], size: Pins) -> tuple[Job, Request]:
    """Reads `RECIPE key=value ...`. The executor's or the launcher's `size` holds unless a key says otherwise."""
    if not words:
        raise JobError(error("unknown-recipe", f"Name a recipe first, as in: python -m {MODULE} llama3_70b_perf tp=4"))
    arguments = Namespace(recipe=words[0], keys=list(words[1:]))
    job, request = describe_for_bridge(read_recipe(arguments), size | read_keys(arguments))
    return job, replace(request, env=read_env(arguments))


def describe_for_bridge(recipe: Recipe, keys: Pins) -> tuple[Job, Request]:
    refuse_keys(keys, NOT_HONOURED)
    model_fields(recipe)  # for its refusals
    job, request = describe(recipe, keys)
    return replace(job, framework="bridge", hf_config=recipe.hf_config), request


def refuse_keys(keys: Pins, ways_out: dict[Setting[Any], str]) -> None:
    asked = [setting for setting in ways_out if setting in keys and keys[setting] != setting.default]
    raise_errors(
        error("not-on-bridge", f"{each.name} is not honoured under Bridge. {ways_out[each]}") for each in asked
    )


def recipe_of(job: Job) -> Recipe:
    return recipe_from_config(job.hf_config) if job.hf_config else RECIPES[job.recipe]


def launched_rank() -> int | None:
    """Returns this process's rank, if torchrun or srun has started it as one."""
    if not launched_size():
        return None
    return int(os.environ["RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_PROCID"])


def launched_size() -> Pins:
    """Returns the nodes and the ranks on each that torchrun or srun has started, if either has."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        ranks, per_node = int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        ranks = int(env["SLURM_STEP_NUM_TASKS"])
        per_node = ranks // int(env["SLURM_STEP_NUM_NODES"])
    else:
        return Pins()
    return Pins.named({Job.num_nodes.name: ranks // per_node, Job.gpus_per_node.name: per_node}, _OF_THE_LAUNCHER)
