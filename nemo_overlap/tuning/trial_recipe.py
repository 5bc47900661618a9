"""Makes the recipe that every trial runs: the user's, for a few steps on synthetic tokens, leaving nothing behind."""

import copy
from dataclasses import replace
from typing import Any

import fiddle as fdl
import nemo_run as run
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.pytorch.callbacks import PreemptionCallback
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler

from nemo_overlap.graph.parts import tokenizer_for
from nemo_overlap.graph.pieces import adapters_of, as_list, has_note, note_of, require_configs, write_note
from nemo_overlap.mcore.access import class_of, get, is_a
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.training.profiling import Profile
from nemo_overlap.training.requeue import SaveBeforeStop
from nemo_overlap.training.run_status import RunStatus
from nemo_overlap.training.schedule_fields import write_schedule
from nemo_overlap.training.starting_point import StartingPoint
from nemo_overlap.training.trial_steps import TrialSteps
from nemo_overlap.tuning.watch import STEPS

_OF_A_REAL_RUN = (Profile, RunStatus, SaveBeforeStop, StartingPoint, ModelCheckpoint, PreemptionCallback)
_NEMOS_PROFILERS = ("NsysCallback", "PytorchProfilerCallback", "MemoryProfileCallback")
_KEPT_OPTIONS = (RunOptions.seed, RunOptions.token_dropping, RunOptions.sharp, RunOptions.numa_binding)
# As early in a warm-up. At the peak rate the first steps are chaotic, and two sound trials would drift apart.
_LR = 1e-5


def require_tunable(recipe: Any) -> None:
    data = require_configs(recipe).data
    if not has_note(recipe):
        message = "Only a recipe with our callback can take a tuned file. Call nemo_overlap.with_overlap on it first."
        raise JobError(error("not-tunable", message))
    pretrains = is_a(data, llm.MockDataModule, llm.PreTrainingDataModule) and not adapters_of(recipe)
    if not (pretrains and is_a(recipe.model, llm.GPTModel)):
        found = f"a {class_of(recipe.model).__name__} on a {class_of(data).__name__}"
        message = f"Trials pre-train a GPT-style model on synthetic tokens, which says little of {found}"
        raise JobError(
            error("not-tunable", f"{message}{' with adapters' * bool(adapters_of(recipe))}. Run it untuned.")
        )


def _is_for_a_trial(callback: Any) -> bool:
    """The monitor of the rate needs a logger, and a trial has none."""
    return not (is_a(callback, *_OF_A_REAL_RUN, LearningRateMonitor) or class_of(callback).__name__ in _NEMOS_PROFILERS)


def trial_recipe(recipe: Any, job: Job) -> Any:
    graph = copy.deepcopy(recipe)
    note = note_of(graph)
    of_the_run = [each for each in settings_of(RunOptions) if each not in _KEPT_OPTIONS]
    write_note(graph, replace(note, keys=note.keys.without([*of_the_run, *settings_of(Schedule)])))

    if not is_a(graph.data, llm.MockDataModule):
        fdl.update_callable(graph.data, llm.MockDataModule, drop_invalid_args=True)  # it keeps the batch sizes
    graph.data.tokenizer = tokenizer_for(job, None)
    graph.data.num_train_samples = STEPS * job.global_batch_size
    graph.model.config.vocab_size = job.model.vocab
    graph.data.rampup_batch_size = None
    graph.optim.lr_scheduler = run.Config(CosineAnnealingScheduler, constant_steps=0)
    schedule = Schedule(max_steps=STEPS, lr=_LR, min_lr=_LR, warmup_steps=0, weight_decay=None, validate_every=0)
    write_schedule(schedule, require_configs(graph))

    graph.log, graph.resume = run.Config(nl.NeMoLogger, name="trial"), None
    callbacks = [each for each in as_list(get(graph.trainer, "callbacks")) if _is_for_a_trial(each)]
    fdl.assign(graph.trainer, logger=False, enable_checkpointing=False, num_sanity_val_steps=0, limit_test_batches=0)
    graph.trainer.callbacks = [*callbacks, run.Config(TrialSteps)]
    return graph
