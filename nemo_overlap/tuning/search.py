"""Decides which trial comes next, and whether anything has beaten the default.

Screening races the alternatives for one choice at a time against the best so far, and repeats only those that the
noise leaves in doubt. Whatever wins so many comparisons may have been lucky, so it then meets the default in fresh,
alternating repeats, which alone decide. Times are compared by their logarithms, which makes differences relative.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from statistics import fmean, median, stdev
from typing import Any, NamedTuple, Protocol

from scipy import stats

from nemo_overlap.plan.estimate.margin import LEAST_GAIN
from nemo_overlap.plan.records.tuning import Candidate, Stage, State, Trial

FIRST_TRIALS = 2  # of the default, which give the reference for the loss and a first idea of the noise
FEWEST_PAIRS, MOST_PAIRS = 3, 20
_MOST_ROUNDS = 6
_MOST_FAILURES = 2  # of a candidate that is needed; one may be the cluster's fault
_IN_A_ROW = 3
_TO_DROP, _TO_LEAD, _TO_ADOPT = 0.97, 0.97, 0.6  # one-sided confidences of the screening
_TO_REPLACE, _TO_GIVE_UP = 0.996, 0.99  # at each look at the repeats, of which there are many
_WORTH_A_REPEAT = 0.02  # the least gain that a candidate must still be capable of
_HOPELESS = 0.15  # a trial that is this much slower, beyond the noise, is stopped early


class Choices(Protocol):
    default: Candidate

    @property
    def knobs(self) -> Sequence[Any]: ...
    @property
    def layouts(self) -> list[Candidate]: ...
    def beside(self, candidate: Candidate, knob: Any) -> list[Candidate]: ...
    def in_force(self, candidate: Candidate) -> Hashable: ...


class Bench(Protocol):
    trials: list[Trial]  # also those of an earlier allocation

    def trials_left(self) -> float: ...
    def run(self, candidate: Candidate, stage: Stage, hopeless_s: float) -> None: ...


class Verdict(NamedTuple):
    state: State
    chosen: Candidate
    words: str
    step_s: float | None = None
    gain: float | None = None
    gain_interval: tuple[float, ...] = ()


class _ClusterFails(Exception):
    """The default no longer trains."""


class Search:
    """Holds no state but the bench's trials, so that it goes on from any of them."""

    def __init__(self, choices: Choices, bench: Bench) -> None:
        self._choices, self._bench, self._default = choices, bench, choices.default
        self._was_cut_short = False
        self._kept_for_repeats = 0.0

    def run(self, challenger: Candidate | None = None) -> Verdict:
        """`challenger` is the winner of a screening that is already over."""
        if not self._establish_default():
            failures = self._trials_of(self._default)
            cause = failures[-1].cause if failures else "The budget ended before its first trial did. Raise it."
            return Verdict("failed", self._default, f"The default did not train, so there is nothing to beat. {cause}")
        try:
            challenger = challenger or self._screen()
            if challenger.name != self._default.name:
                return self._confirm(challenger)
        except _ClusterFails as failure:
            words = f"The default has stopped training, so a node may have gone bad. {failure}"
            return Verdict("failed", self._default, f"{words} The same command goes on from before the failures.")
        others = [trial for trial in self._bench.trials if trial.candidate != self._default.name]
        timed = {trial.candidate for trial in others if trial.is_timed}
        failed = {trial.candidate for trial in others} - timed
        reason = f"Of {len(timed)} other candidate(s) that were timed, none was faster beyond the noise."
        return self._keep(f"{reason} {len(failed)} more failed or were thrown out." if failed else reason)

    def _try(self, candidate: Candidate, stage: Stage, hopeless_s: float = math.inf) -> None:
        """Runs a trial. After several failures in a row, the default shows whether the candidates are to blame."""
        self._bench.run(candidate, stage, hopeless_s)
        latest = self._bench.trials[-_IN_A_ROW:]
        if stage == "screening" and len(latest) == _IN_A_ROW and all(trial.broke for trial in latest):
            self._bench.run(self._default, stage, math.inf)
            if (last := self._bench.trials[-1]).broke and last.candidate == self._default.name:
                raise _ClusterFails(last.cause)

    def _establish_default(self) -> bool:
        earlier_failures = len(self._trials_of(self._default)) - len(self._times(self._default))
        for _ in range(FIRST_TRIALS + _MOST_FAILURES):
            measured = len(self._times(self._default))
            failures = len(self._trials_of(self._default)) - measured - earlier_failures
            if measured < FIRST_TRIALS and failures < _MOST_FAILURES and self._has_time_for(1):
                self._bench.run(self._default, "screening", math.inf)
        return bool(self._times(self._default))

    def _screen(self) -> Candidate:
        choices, best = self._choices, self._default
        self._kept_for_repeats = min(max(2 * FEWEST_PAIRS, self._bench.trials_left() / 4), 2 * MOST_PAIRS)
        ahead = [len(choices.beside(best, knob)) for knob in choices.knobs]
        seen = {choices.in_force(each) for each in (best, *choices.layouts)}
        best = self._race(best, choices.layouts, sum(ahead))
        for place, knob in enumerate(choices.knobs):
            before = None
            while best is not before:  # it follows a knob for as long as that gains
                others = [each for each in choices.beside(best, knob) if choices.in_force(each) not in seen]
                seen.update(map(choices.in_force, others))
                before, best = best, self._race(best, others, sum(ahead[place + 1 :]))
        return best

    def _race(self, best: Candidate, others: list[Candidate], untried: int) -> Candidate:
        """Returns the fastest. It takes only its share of the time, beside the candidates that are yet `untried`."""
        for_screening = self._bench.trials_left() - self._kept_for_repeats
        for_later = self._kept_for_repeats + for_screening * untried / max(1, untried + len(others))
        for repeats in range(1, _MOST_ROUNDS + 1):
            due = [each for each in (*others, best) if len(self._trials_of(each)) < repeats]
            if repeats > 1 and self._bench.trials_left() < len(due) + for_later:
                break
            for each in due:
                leader = min(filter(self._times, (best, *others)), key=self._mean)
                if self._has_time_for(1 if leader is self._default else 1 + self._kept_for_repeats):
                    hopeless_s = math.exp(self._mean(best) + _HOPELESS + 3 * self._noise()[0])
                    self._try(each, "screening", math.inf if each is best else hopeless_s)
            others = [each for each in others if self._is_sound(each)]
            leader = min((best, *others), key=self._mean)
            others = [each for each in others if each is leader or self._may_beat(each, leader)]
            is_settled = self._leads(leader, best, _TO_LEAD) or not self._may_beat(leader, best)
            if not others or (others == [leader] and is_settled):
                break
        leader = min((best, *others), key=self._mean)
        return leader if self._leads(leader, best, _TO_ADOPT) else best

    def _may_beat(self, one: Candidate, other: Candidate) -> bool:
        return self._mean(other) - self._mean(one) + self._doubt(one, other, _TO_DROP) > _WORTH_A_REPEAT

    def _leads(self, one: Candidate, other: Candidate, confidence: float) -> bool:
        return self._mean(other) - self._mean(one) > max(LEAST_GAIN, self._doubt(one, other, confidence))

    def _doubt(self, one: Candidate, other: Candidate, confidence: float) -> float:
        """Returns how far noise may have moved the difference of two means."""
        noise, freedom = self._noise()
        error = noise * math.sqrt(1 / len(self._times(one)) + 1 / len(self._times(other)))
        return _student(confidence, max(1, freedom)) * error

    def _noise(self) -> tuple[float, int]:
        """Pools the deviation of all candidates that ran more than once. Also returns its degrees of freedom."""
        groups: dict[str, list[float]] = {}
        for trial in self._bench.trials:
            if trial.outcome == "measured":
                groups.setdefault(trial.candidate, []).append(math.log(trial.step_s))
        freedom = sum(len(group) - 1 for group in groups.values())
        squares = sum((each - mean) ** 2 for group in groups.values() for mean in [fmean(group)] for each in group)
        return math.sqrt(squares / max(1, freedom)), freedom

    def _confirm(self, challenger: Candidate) -> Verdict:
        earlier = sum(trial.stage == "confirmation" for trial in self._bench.trials)
        while True:
            repeats = [trial for trial in self._bench.trials if trial.stage == "confirmation"]
            of_default = [
                each for each in repeats[earlier:] if each.candidate == self._default.name and not each.is_timed
            ]
            if len(of_default) >= _MOST_FAILURES:
                raise _ClusterFails(of_default[-1].cause)
            failures = [each for each in self._trials_of(challenger) if each.outcome != "measured"]
            if len(failures) >= _MOST_FAILURES or any(trial.outcome == "departed" for trial in failures):
                return self._keep(f"The best candidate, {challenger.name}, failed in its repeats. {failures[-1].cause}")
            pairs = _pairs(repeats, self._default.name, challenger.name)
            gains = [math.log(default.step_s / other.step_s) for default, other in pairs]
            is_enough = len(gains) >= FEWEST_PAIRS
            if is_enough and _bound(gains, 1 - _TO_REPLACE) > 0 and fmean(gains) > LEAST_GAIN:
                step_s = median(other.step_s for _, other in pairs)
                words = f"{challenger.name} is {_in_words(gains)}, at {step_s:.4g} s a step."
                return Verdict(self._state(), challenger, words, step_s, *_as_ratios(gains))
            is_futile = is_enough and _bound(gains, _TO_GIVE_UP) < LEAST_GAIN
            if is_futile or len(gains) >= MOST_PAIRS or not self._has_time_for(2):
                break
            for each in (self._default, challenger)[:: -1 if len(gains) % 2 else 1]:  # so that a drift favours neither
                self._try(each, "confirmation")
        if len(gains) < 2:
            return self._keep(f"The best candidate, {challenger.name}, had no time for its repeats.")
        kept = self._keep(f"The best candidate, {challenger.name}, is {_in_words(gains)}, which does not show a gain.")
        gain, interval = _as_ratios(gains)
        return kept._replace(gain=gain, gain_interval=interval)

    def _keep(self, reason: str) -> Verdict:
        step_s = math.exp(median(self._times(self._default)))
        return Verdict(self._state(), self._default, f"Keep the default, at {step_s:.4g} s a step. {reason}", step_s)

    def _state(self) -> State:
        return "out_of_time" if self._was_cut_short else "finished"

    def _has_time_for(self, trials: float) -> bool:
        has_time = self._bench.trials_left() >= trials
        self._was_cut_short |= not has_time
        return has_time

    def _trials_of(self, candidate: Candidate) -> list[Trial]:
        return [trial for trial in self._bench.trials if trial.candidate == candidate.name]

    def _times(self, candidate: Candidate) -> list[float]:
        return [math.log(trial.step_s) for trial in self._trials_of(candidate) if trial.outcome == "measured"]

    def _mean(self, candidate: Candidate) -> float:
        return fmean(self._times(candidate))

    def _is_sound(self, candidate: Candidate) -> bool:
        return 0 < len(self._times(candidate)) == len(self._trials_of(candidate))


def _pairs(repeats: list[Trial], default: str, challenger: str) -> list[tuple[Trial, Trial]]:
    """Pairs the repeats that ran one after the other. Where one failed, its partner does not count either."""
    both = ({trial.candidate: trial for trial in repeats[at : at + 2]} for at in range(0, len(repeats) - 1, 2))
    whole = (pair for pair in both if pair.keys() == {default, challenger})
    pairs = ((pair[default], pair[challenger]) for pair in whole)
    return [pair for pair in pairs if all(trial.outcome == "measured" for trial in pair)]


@functools.cache
def _student(quantile: float, freedom: int) -> float:
    return float(stats.t.ppf(quantile, freedom))


def _bound(gains: list[float], quantile: float) -> float:
    return fmean(gains) + _student(quantile, len(gains) - 1) * stdev(gains) / math.sqrt(len(gains))


def _as_ratios(gains: list[float]) -> tuple[float, tuple[float, ...]]:
    return math.expm1(fmean(gains)), tuple(math.expm1(_bound(gains, quantile)) for quantile in (0.025, 0.975))


def _in_words(gains: list[float]) -> str:
    gain, (low, high) = _as_ratios(gains)
    side = "faster" if gain >= 0 else "slower"
    return f"{abs(gain):.1%} {side} than the default ({low:+.1%} to {high:+.1%} in {len(gains)} alternating repeats)"
