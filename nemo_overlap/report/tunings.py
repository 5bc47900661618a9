"""The trials of `nemo-overlap tune`, candidate by candidate."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from nemo_overlap.plan.records.tuning import DEFAULT, Candidate, Tuning

_WORDS = {"departed": "thrown out", "slow": "dropped early", "out_of_memory": "out of memory"}


@dataclass(frozen=True)
class Row:
    name: str
    trials: int
    step_s: float | None
    estimated_s: float | None
    gain: float | None  # in speed, over the default's median
    spread: tuple[float, float] | None  # the gains of its slowest and its fastest step
    is_chosen: bool
    was_dropped: bool  # early, as too slow; it is not drawn, since it would squeeze the others together
    remark: str


def is_tuned_file(path: Path) -> bool:
    """Tells it from a trace by its first entries, without reading a trace of gigabytes."""
    try:
        with path.open("rb") as file:
            return re.search(rb"\btunings\"?\s*:", file.read(4096).replace(b"\0", b"")) is not None
    except OSError:  # reading it as a trace will say why
        return False


def rows_of(tuning: Tuning) -> list[Row]:
    """Lists the fastest first, and then those that gave no time."""

    def times(name: str) -> list[float]:
        return [trial.step_s for trial in tuning.trials if trial.candidate == name and trial.is_timed]

    default_s = median(times(DEFAULT)) if times(DEFAULT) else None

    def row(candidate: Candidate) -> Row:
        trials = [trial for trial in tuning.trials if trial.candidate == candidate.name]
        steps = [seconds for trial in trials if trial.is_timed for seconds in trial.steps_s]
        step_s = median(times(candidate.name)) if steps else None
        gain = default_s / step_s - 1 if default_s and step_s else None
        spread = (default_s / max(steps) - 1, default_s / min(steps) - 1) if default_s and steps else None
        is_chosen = tuning.has_answer and candidate.name == tuning.chosen
        troubles = [
            f"{_WORDS.get(trial.outcome, trial.outcome)} in trial {trial.number}. {trial.cause}".strip()
            for trial in trials
            if trial.outcome != "measured"
        ]
        remark = " ".join(["chosen."] * is_chosen + troubles)
        dropped = all(trial.outcome == "slow" for trial in trials)
        return Row(candidate.name, len(trials), step_s, candidate.estimated_s, gain, spread, is_chosen, dropped, remark)

    return sorted(map(row, tuning.candidates), key=lambda each: (each.step_s is None, each.step_s or 0))


def summary(tuning: Tuning) -> str:
    verdict = tuning.verdict or f"It has not finished, after {len(tuning.trials)} trials."
    on_the_cpu = " These are times of CPU ranks, which say nothing of a GPU." * (tuning.gpu == "cpu")
    return f"Tuning of {tuning.title}, {tuning.date}: {verdict}{on_the_cpu}"


@dataclass(frozen=True)
class Axis:
    """Places values between 0 and 100, with a little room at both ends."""

    low: float
    high: float

    @classmethod
    def around(cls, values: list[float]) -> "Axis":
        room = 0.05 * (max(values) - min(values)) or 0.01
        return cls(min(values) - room, max(values) + room)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    rows: list[Row]
    gains: Axis
    seconds: Axis | None  # None where no candidate has both an estimate and a measurement


def chart_of(tuning: Tuning) -> Chart:
    rows = rows_of(tuning)
    gains = [0.0, *(gain for row in rows if not row.was_dropped for gain in row.spread or ())]
    seconds = [each for row in rows if row.step_s and row.estimated_s for each in (row.step_s, row.estimated_s)]
    return Chart(tuning.title, summary(tuning), rows, Axis.around(gains), Axis.around(seconds) if seconds else None)
