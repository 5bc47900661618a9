"""The callbacks of one of our recipes."""

from typing import Any

import nemo_run as run

from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import CALLBACK_KEYS, only
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.garbage import CollectTogether
from nemo_overlap.training.profiling import Profile
from nemo_overlap.training.requeue import SaveBeforeStop
from nemo_overlap.training.seeding import Seeded
from nemo_overlap.training.starting_point import StartingPoint
from nemo_overlap.training.throughput import Throughput
from nemo_overlap.training.timeouts import Timeouts

DEFAULT_SEED = 1234  # NeMo's


def callbacks_for(job: Job, keys: dict[str, Any]) -> list[Any]:
    record = {
        "name": job.recipe,
        "keys": {key: value for key, value in keys.items() if key not in CALLBACK_KEYS},
        "deferral_limit": job.deferral_limit,
    }
    callbacks = [
        run.Config(CommOverlapCallback, **only(keys, CALLBACK_KEYS), recipe=record),
        run.Config(Seeded, seed=keys.get("seed", DEFAULT_SEED), deterministic=job.deterministic),
        run.Config(Timeouts, startup_s=job.startup_timeout_s, step_s=keys.get("step_timeout_s")),
        run.Config(Throughput),
        run.Config(CollectTogether),
    ]
    if "profile_steps" in keys:
        callbacks.append(run.Config(Profile, steps=keys["profile_steps"], ranks=keys.get("profile_ranks")))
    if "restore_from" in keys:
        callbacks.append(run.Config(StartingPoint, path=keys["restore_from"]))
    if job.saves:
        callbacks.append(run.Config(SaveBeforeStop, lead_s=keys.get("save_lead_s", 0)))  # else the plan sets it
    return callbacks
