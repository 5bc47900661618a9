"""Runs the tuner's search against made-up step times. Usage: python -m benchmarks.tuning_simulation

Each trial's time is off by itself, so the steps within a trial average nothing out. The candidates are those that a
dry run lists for Llama 3 70B on 64 H100.
"""

import functools
import random

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.tuning import Candidate, Trial
from nemo_overlap.recipes import RECIPES
from nemo_overlap.tuning.search import Search
from nemo_overlap.tuning.space import Space

RUNS = 100
_FIRST_SEED = 1000  # the search's confidences were chosen on lower ones


class Choices:
    """A layout, and a value for each knob. A candidate's keys hold those that are not the default's."""

    default = Candidate("default", {})

    def __init__(self, layouts, values_by_knob):
        self.layouts = [self._candidate({"layout": each}) for each in range(layouts)]
        self.knobs, self._values = list(values_by_knob), values_by_knob
        self.changes = [("layout", each) for each in range(layouts)]
        self.changes += [(knob, each) for knob, count in values_by_knob.items() for each in range(count)]

    def beside(self, candidate, knob):
        return [self._candidate(candidate.keys | {knob: each}) for each in range(self._values[knob])]

    def in_force(self, candidate):
        return candidate.name

    def _candidate(self, keys):
        return Candidate(str(sorted(keys.items())), keys)


@functools.cache
def like_llama3_70b():
    job, request = describe(RECIPES["llama3_70b_perf"], user_pins({}))
    space = Space(job, Hardware(GPUS["h100"]), request)
    return Choices(len(space.layouts), {knob.name: len(space.beside(space.default, knob)) for knob in space.knobs})


class Bench:
    def __init__(self, true_s, budget, noise=0.0, seed=0, trials=()):
        self.trials, self._true_s, self._noise, self._random = list(trials), true_s, noise, random.Random(seed)
        self._budget = len(self.trials) + budget

    def trials_left(self):
        return self._budget - len(self.trials)

    def run(self, candidate, stage, hopeless_s):
        """`true_s` gives a candidate's seconds, or the outcome with which it fails."""
        true_s, number = self._true_s(candidate), len(self.trials) + 1
        if isinstance(true_s, str):
            self.trials.append(Trial(number, candidate.name, stage, true_s, 1, cause="It was made to fail."))
            return
        step_s = true_s * self._random.lognormvariate(0, self._noise)
        outcome = "slow" if step_s > hopeless_s else "measured"
        self.trials.append(Trial(number, candidate.name, stage, outcome, 1, steps_s=[step_s]))


def simulate(speed, noise, budget, runs=RUNS):
    """Counts the right answers, where one change is `speed` times as fast. Also returns the mean number of trials."""
    choices, right, trials = like_llama3_70b(), 0, 0
    for seed in range(_FIRST_SEED, _FIRST_SEED + runs):
        faster = choices.changes[seed % len(choices.changes)]
        bench = Bench(lambda each, faster=faster: 1 / speed if faster in each.keys.items() else 1, budget, noise, seed)
        chosen = Search(choices, bench).run().chosen
        right += chosen is choices.default if speed == 1 else faster in chosen.keys.items()
        trials += len(bench.trials)
    return right, trials / runs


def main():
    print(f"{len(like_llama3_70b().changes)} changes. Right answers in {10 * RUNS} runs (mean trials).")
    for noise in (0.01, 0.05):
        for budget in (40, 80, 200):
            results = (simulate(speed, noise, budget, 10 * RUNS) for speed in (1, 1.1))
            same, faster = (f"{right} ({trials:.0f})" for right, trials in results)
            print(f"noise {noise:.0%}, budget of {budget} trials: no difference {same}, one 10% faster {faster}")


if __name__ == "__main__":
    main()
