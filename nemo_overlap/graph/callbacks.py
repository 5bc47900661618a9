"""The callbacks of one of our recipes."""

from typing import Any

import nemo_run as run

from nemo_overlap.plan.keys import CALLBACK_KEYS
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.garbage import CollectTogether
from nemo_overlap.training.profiling import Profile
from nemo_overlap.training.recipe_note import RecipeNote
from nemo_overlap.training.requeue import SaveBeforeStop
from nemo_overlap.training.run_status import RunStatus
from nemo_overlap.training.seeding import Seeded
from nemo_overlap.training.starting_point import StartingPoint
from nemo_overlap.training.throughput import Throughput
from nemo_overlap.training.timeouts import Timeouts


def callbacks_for(recipe: Recipe, job: Job, keys: Pins) -> list[Any]:
    options, arguments = keys.laid_over(RunOptions()), keys.only(CALLBACK_KEYS.values())
    note = RecipeNote(job.recipe, keys.without(CALLBACK_KEYS.values()), hf_config=recipe.hf_config)
    callbacks = [
        run.Config(CommOverlapCallback, **arguments.by_name, recipe=note.to_dict()),
        run.Config(Seeded, seed=options.seed, deterministic=job.deterministic),
        run.Config(Timeouts, startup_s=job.startup_timeout_s, step_s=options.step_timeout_s),
        run.Config(Throughput),
        run.Config(CollectTogether),
    ]
    if options.profile_steps:
        callbacks.append(run.Config(Profile, steps=options.profile_steps, ranks=options.profile_ranks))
    if options.restore_from:
        callbacks.append(run.Config(StartingPoint, path=options.restore_from))
    if job.saves:
        callbacks.append(run.Config(SaveBeforeStop, lead_s=options.save_lead_s or 0))  # else the plan sets it
    # Last, so that a job which another callback refuses leaves no attempt behind.
    return [*callbacks, run.Config(RunStatus)]
