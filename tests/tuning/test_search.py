"""The search, on made-up step times."""

import pytest

from benchmarks.tuning_simulation import Bench, Choices, simulate
from nemo_overlap.tuning.search import Search

CHOICES = Choices(3, {"bucket": 2, "margin": 3})


def test_with_noise_and_no_real_difference_it_keeps_the_default():
    assert simulate(speed=1, noise=0.05, budget=200)[0] >= 95


def test_with_noise_it_finds_the_one_candidate_that_is_a_tenth_faster():
    assert simulate(speed=1.1, noise=0.05, budget=200)[0] >= 90


def gaining(candidate):
    return 0.9 ** len(candidate.keys.items() & {("layout", 1), ("margin", 2)})


def test_gains_add_up_and_without_noise_each_candidate_is_screened_once():
    bench = Bench(gaining, 100)
    verdict = Search(CHOICES, bench).run()
    assert (verdict.state, verdict.chosen.keys) == ("finished", {"layout": 1, "margin": 2})
    assert (verdict.step_s, verdict.gain) == pytest.approx((0.81, 1 / 0.81 - 1))
    assert len(bench.trials) == 2 + 8 + 6
    assert [trial.candidate == "default" for trial in bench.trials[-6:]] == [True, False, False, True, True, False]


@pytest.mark.parametrize("done", range(0, 16, 2))
def test_it_goes_on_from_any_trial_and_repeats_none(done):
    whole = Bench(gaining, 100)
    expected = Search(CHOICES, whole).run()
    resumed = Bench(gaining, 100, trials=whole.trials[:done])
    assert Search(CHOICES, resumed).run() == expected
    assert resumed.trials == whole.trials


@pytest.mark.parametrize("budget", range(1, 16))
def test_it_keeps_to_its_budget_and_replaces_the_default_only_after_repeats(budget):
    bench = Bench(gaining, budget)
    verdict = Search(CHOICES, bench).run()
    repeats = [trial for trial in bench.trials if trial.stage == "confirmation"]
    assert len(bench.trials) <= budget
    assert verdict.state == "out_of_time"
    assert (verdict.chosen is not CHOICES.default) == (len(repeats) >= 6) == (budget >= 10)


def test_a_lucky_screening_does_not_replace_the_default():
    bench = Bench(lambda each: 0.8 if each.keys == {"layout": 0} and len(bench.trials) < 5 else 1, 100)
    verdict = Search(CHOICES, bench).run()
    assert (verdict.chosen, verdict.gain) == (CHOICES.default, 0)
    assert verdict.words.startswith("Keep the default")


@pytest.mark.parametrize(
    ("outcome", "failures", "wins"), [("hung", 1, True), ("hung", 2, False), ("departed", 1, False)]
)
def test_a_winner_may_fail_once_in_its_repeats_but_never_train_wrongly(outcome, failures, wins):
    def true_s(candidate):
        failed = sum(trial.outcome == outcome for trial in bench.trials)
        return outcome if candidate.keys and len(bench.trials) >= 10 and failed < failures else gaining(candidate)

    bench = Bench(true_s, 100)
    assert (Search(CHOICES, bench).run().chosen is not CHOICES.default) == wins


def test_a_default_that_never_trains_ends_the_search_with_its_cause():
    bench = Bench(lambda _: "crashed", 100)
    verdict = Search(CHOICES, bench).run()
    assert (verdict.state, len(bench.trials)) == ("failed", 2)
    assert "It was made to fail." in verdict.words


@pytest.mark.parametrize("sound", [3, 10])
def test_a_node_that_goes_bad_ends_the_search_and_blames_no_candidate(sound):
    bench = Bench(lambda each: gaining(each) if len(bench.trials) < sound else "crashed", 100)
    verdict = Search(CHOICES, bench).run()
    assert (verdict.state, len(bench.trials)) == ("failed", sound + 4)
    assert "a node may have gone bad" in verdict.words


def test_candidates_that_all_fail_are_counted_and_the_search_goes_on():
    verdict = Search(CHOICES, Bench(lambda each: "crashed" if each.keys else 1, 100)).run()
    assert verdict.state == "finished"
    assert "8 more failed" in verdict.words
