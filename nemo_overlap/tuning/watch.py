"""Runs one trial under limits on its time, and says how it ended."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.node.failure_kinds import OUT_OF_MEMORY, kind_of_abort
from nemo_overlap.plan.findings import printable
from nemo_overlap.plan.records.tuning import Outcome, Stage, Trial
from nemo_overlap.run_files import TRIAL_STEPS_FILE
from nemo_overlap.status.launcher_log import HOST_MEMORY, read_logs, what_was_said
from nemo_overlap.tuning.launchers import LOG_FILE, Launcher

WARMUP_STEPS = 2  # in which kernels compile, CUDA graphs are captured and the optimizer makes its state
STEPS = WARMUP_STEPS + 5
_STEPS_TO_GIVE_UP = 2
_POLL_S = 0.25
_TO_EXIT_S = 20  # after its last step


class Limits(NamedTuple):
    startup_s: float  # until the end of the warm-up
    step_s: float
    hopeless_s: float  # a trial whose steps all take longer is stopped
    deadline: float  # on the monotonic clock


class _Step(NamedTuple):
    seconds: float
    loss: float | None
    grad_norm: float | None


class OutOfTime(Exception):
    """The budget ended during a trial, which therefore says nothing about its candidate."""


class Watch:
    def __init__(self, launcher: Launcher, folder: Path, limits: Limits) -> None:
        self._launcher, self._folder, self._limits = launcher, folder, limits
        self._steps: list[_Step] = []
        self._startup_s = 0.0

    def run(self, job: str, number: int, candidate: str, stage: Stage) -> Trial:
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in (TRIAL_STEPS_FILE, LOG_FILE):  # a preempted trial has left its own
            (self._folder / name).write_text("")
        started = time.monotonic()
        self._launcher.start(self._folder, job)
        try:
            outcome, cause = self._follow(started)
        finally:
            self._launcher.stop()
        seconds, losses, norms = ([_rounded(step[column]) for step in self._steps] for column in range(3))
        took_s, steps_s = round(time.monotonic() - started, 1), [each for each in seconds[WARMUP_STEPS:] if each]
        return Trial(
            number, candidate, stage, outcome, took_s, round(self._startup_s, 1), steps_s, losses, norms, cause
        )

    def _follow(self, started: float) -> tuple[Outcome, str]:
        limits, last_step_at = self._limits, started
        while True:
            status, now, before = self._launcher.exit_status(), time.monotonic(), len(self._steps)
            lines = (self._folder / TRIAL_STEPS_FILE).read_text().split("\n")[:-1]  # the last may be half written
            self._steps = [_Step(*json.loads(line)) for line in lines]
            timed = [step.seconds for step in self._steps[WARMUP_STEPS:]]
            if len(self._steps) > before:
                last_step_at, self._startup_s = now, max(0, now - started - sum(timed))

            if len(self._steps) >= STEPS:
                if status is not None or now > min(last_step_at + _TO_EXIT_S, limits.deadline):
                    return "measured", ""
            elif status is not None:
                return self._cause_of_death(status)
            elif len(timed) >= _STEPS_TO_GIVE_UP and min(timed) > limits.hopeless_s:
                return "slow", ""
            elif len(self._steps) < WARMUP_STEPS and now > started + limits.startup_s:
                return "hung", f"It had not warmed up after {limits.startup_s:.0f} s."
            elif len(self._steps) >= WARMUP_STEPS and now > last_step_at + limits.step_s:
                return "hung", f"Step {len(self._steps) + 1} had not ended after {limits.step_s:.0f} s."
            elif now > limits.deadline:
                raise OutOfTime
            time.sleep(_POLL_S)

    def _cause_of_death(self, status: int) -> tuple[Outcome, str]:
        time.sleep(
            2
        )  # if the whole job is being ended, our own signal is on its way, and the candidate is not to blame
        said = what_was_said(read_logs([str(self._folder / LOG_FILE)], ""), 0)
        exits = [each.how for each in said.first_exits]
        causes = [
            *([said.finding[1]] if said.finding else []),
            *(each.how for each in said.first_exits if each.is_from_outside),
            *(each.message for each in said.aborts),
            *([said.exception] if said.exception else []),
            *exits,
        ]
        cause = printable(causes[0][:300].rstrip(".")) if causes else f"It ended with status {status}"
        lacks_memory = HOST_MEMORY in exits or any(kind_of_abort(each) == OUT_OF_MEMORY for each in causes)
        return "out_of_memory" if lacks_memory else "crashed", f"{cause}."


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
