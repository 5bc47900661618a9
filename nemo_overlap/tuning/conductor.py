"""Conducts a tuning on its compute node: runs the trials that the search asks for, and saves after each."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from statistics import median

from nemo_overlap.node.boot import inspect_node
from nemo_overlap.node.handoff import Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.measured import with_candidate
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.records.tuning import DEFAULT, Candidate, Stage, Trial, Tuning, work_of
from nemo_overlap.tuning import losses
from nemo_overlap.tuning.launchers import LOG_FILE, Launcher
from nemo_overlap.tuning.order import Order
from nemo_overlap.tuning.search import Search
from nemo_overlap.tuning.space import IN_A_TRIAL, Space
from nemo_overlap.tuning.watch import Limits, OutOfTime, Watch
from nemo_overlap.versions import library_versions

# A trial counts as hung after so many times what the default took, and so many seconds more.
_STARTUP_PATIENCE, _STEP_PATIENCE, _GRACE_S = 3, 5, 15
_OUTCOMES = {
    "departed": "is thrown out, because it does not train as the default does.",
    "crashed": "crashed.",
    "out_of_memory": "ran out of memory.",
    "hung": "hung, and was stopped.",
}


def task_of_a_trial(saved: Task, real: Plan, candidate: Candidate, folder: str) -> Task:
    """Pins all that the `real` job would get, since the rules decide some things otherwise on synthetic tokens."""
    assert saved.job
    keys = {name: value for name, value in (real.settings | real.companions).items() if value is not None}
    request = with_candidate(saved.request, keys | candidate.keys, candidate.env, IN_A_TRIAL)
    return replace(saved, job=replace(saved.job, run_dir=folder), request=request)


class Conductor:
    """`trial` is the task of the saved recipe. Each trial gets a folder in `folder`."""

    def __init__(
        self,
        order: Order,
        trial: Task,
        launcher: Launcher,
        folder: Path,
        save: Callable[[Tuning], None],
        say: Callable[[str], None],
    ) -> None:
        self._deadline = time.monotonic() + order.budget_s
        self._trial, self._launcher, self._folder, self._save, self._say = trial, launcher, folder, save, say
        job, hardware = order.task.job, inspect_node(trial).hardware
        assert job
        self._job, self._space = job, Space(job, hardware, order.task.request)
        sizes = job.num_nodes, job.gpus_per_node, job.global_batch_size
        work = work_of(self._space.untuned.job)
        self._begun = Tuning(job.recipe, work, hardware.gpu.key, *sizes, library_versions(), "", asked=order.asked)
        stated = order.task.request.pins.only(settings_of(OverlapSettings)).without_none().by_name
        self._begun = replace(self._begun, stated=stated)
        earlier = next((each for each in order.earlier.tunings if each.is_of_the_same_job(self._begun)), self._begun)
        self._candidates = {each.name: each for each in earlier.candidates}
        self.trials = list(earlier.trials)
        repeats = [each for each in self.trials if each.stage == "confirmation"]
        if len(repeats) % 2:  # its partner would run on other nodes
            self.trials[self.trials.index(repeats[-1])] = replace(repeats[-1], stage="screening")
        was_confirming = earlier.state == "running" and earlier.trials and earlier.trials[-1].stage == "confirmation"
        challengers = [each.candidate for each in repeats[-2:] if each.candidate != DEFAULT and was_confirming]
        self._challenger = self._candidates[challengers[-1]] if challengers else None

    def conduct(self) -> Tuning:
        resumed = f", after {len(self.trials)} earlier trials" if self.trials else ""
        self._say(f"Tuning {self._space.untuned.title}{resumed}. {self._time_left()}")
        self._save(self._so_far())
        verdict = Search(self._space, self).run(self._challenger)
        words = verdict.words
        if verdict.state == "out_of_time":
            words += " The budget ended before the search did, and the same command goes on with it."
        tuning = replace(
            self._so_far(),
            state=verdict.state,
            verdict=words,
            chosen=verdict.chosen.name,
            step_s=verdict.step_s and float(f"{verdict.step_s:.5g}"),
            gain=verdict.gain and round(verdict.gain, 4),
            gain_interval=[round(bound, 4) for bound in verdict.gain_interval],
        )
        self._save(tuning)
        return tuning

    def trials_left(self) -> float:
        took_s = [each.took_s for each in self.trials if each.outcome == "measured"]
        left_s = max(0.0, self._deadline - time.monotonic())
        return left_s / max(0.1, median(took_s)) if took_s else math.inf if left_s else 0

    def run(self, candidate: Candidate, stage: Stage, hopeless_s: float) -> None:
        number = len(self.trials) + 1
        folder = self._folder / f"trial-{number}"
        watch = Watch(self._launcher, folder, self._limits(hopeless_s))
        task = task_of_a_trial(self._trial, self._space.plan_of(candidate), candidate, str(folder))
        try:
            trial = watch.run(Submission((task,)).encode(), number, candidate.name, stage)
        except OutOfTime:
            self._say(f"The budget ended during a trial of {candidate.name}.")
            return
        self._candidates.setdefault(candidate.name, candidate)
        if trial.is_timed and (cause := self._departure(trial, candidate)):
            trial = replace(trial, outcome="departed", cause=cause)
        self.trials.append(trial)
        self._save(self._so_far())
        self._say(f"Trial {number}: {candidate.name} {self._in_words(trial, folder)} {self._time_left()}")

    def _limits(self, hopeless_s: float) -> Limits:
        if not (defaults := self._measured(DEFAULT)):
            return Limits(self._job.startup_timeout_s, self._job.startup_timeout_s, hopeless_s, self._deadline)
        startup_s = _STARTUP_PATIENCE * max(each.startup_s for each in defaults) + _GRACE_S
        step_s = _STEP_PATIENCE * max(each.step_s for each in defaults) + _GRACE_S
        return Limits(startup_s, step_s, hopeless_s, self._deadline)

    def _departure(self, trial: Trial, candidate: Candidate) -> str | None:
        if None in trial.losses:
            return f"At step {trial.losses.index(None) + 1} it had no finite loss."
        measured = [each for each in self.trials if each.outcome == "measured"]
        alike = [each for each in measured if self._candidates[each.candidate].sharding == candidate.sharding]
        if alike:
            return losses.departure(trial, alike[0], losses.SAME_WEIGHTS)
        return losses.departure(trial, measured[0], losses.OTHER_WEIGHTS) if measured else None

    def _measured(self, name: str) -> list[Trial]:
        return [each for each in self.trials if each.candidate == name and each.outcome == "measured"]

    def _so_far(self) -> Tuning:
        def with_step(candidate: Candidate) -> Candidate:
            times = [each.step_s for each in self.trials if each.candidate == candidate.name and each.is_timed]
            return replace(candidate, step_s=float(f"{median(times):.5g}") if times else None)

        candidates = list(map(with_step, self._candidates.values()))
        return replace(self._begun, date=date.today().isoformat(), candidates=candidates, trials=list(self.trials))

    def _in_words(self, trial: Trial, folder: Path) -> str:
        if not trial.is_timed:
            return f"{_OUTCOMES[trial.outcome]} {trial.cause} See {folder.name}/{LOG_FILE}."
        words = f"took {trial.step_s:.4g} s a step"
        if trial.candidate != DEFAULT:
            words += f", {trial.step_s / median(each.step_s for each in self._measured(DEFAULT)):.3f} of the default's"
        if trial.stage == "confirmation":
            words += ", in an alternating repeat"
        return f"{words}, and was dropped early." if trial.outcome == "slow" else f"{words}."

    def _time_left(self) -> str:
        minutes = max(0.0, self._deadline - time.monotonic()) / 60
        return f"At most {minutes:.0f} min left."
