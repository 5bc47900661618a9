"""A whole tuning for GPUs, whose trials are only played. tests/slurm/test_tuning.py runs real ones."""

import pytest

from nemo_overlap.plan.records.tuned_file import TunedFile, read_tuned_file
from tests.support.submitting import REAL_DATA
from tests.support.tunings import conducted, with_a_better_way

SMALL = dict(tp=4, pp=4, cp=2, vp=5, micro_batch_size=1, cuda_graphs=False, tp_comm_overlap=False)
TRACEBACK = "Traceback (most recent call last):\n  File x\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tuned.json"


def test_it_finds_a_layout_and_then_its_settings(out):
    tuning, launcher, lines = conducted(out, with_a_better_way)
    assert tuning.chosen == "TP8 DP8 MBS1, bucket_size=134217728, connections=8"
    assert read_tuned_file(out).tunings == [tuning]
    assert len(out.read_text().splitlines()) < 30 + len(tuning.trials) + len(tuning.candidates)
    assert len(lines) == 1 + len(tuning.trials)
    assert lines[1].startswith("Trial 1: default took 17.") and lines[1].endswith("At most 596 min left.")
    assert not launcher.is_running


def test_a_trial_has_the_kernels_of_the_real_run(out):
    _, launcher, _ = conducted(out, lambda *_: dict(step_s=10), **REAL_DATA, **SMALL)
    assert {plan.companions["cross_entropy_fusion_impl"] for plan in launcher.plans} == {"native"}
    assert all(plan.job.synthetic_data and plan.ok for plan in launcher.plans)


@pytest.mark.parametrize(
    ("fault", "outcome", "cause", "most_s"),
    [
        (dict(steps=0, status=1, log=f"{TRACEBACK}AssertionError: no\x1b[2J"), "crashed", r"Error: no\x1b", 50),
        (dict(steps=3, status=137, log="srun: error: n1: task 3: Killed"), "crashed", "Killed", 200),
        (dict(steps=1, status=1, log=f"{TRACEBACK}OSError: CUDA out of memory"), "out_of_memory", "CUDA", 200),
        (dict(steps=0, status=1, log="srun: error: n1: task 3: Out Of Memory"), "out_of_memory", "Out Of", 50),
        (dict(steps=0, status=None), "hung", "had not warmed up after 375 s", 400),
        (dict(steps=4, status=None), "hung", "Step 5 had not ended after 65 s", 250),
        (dict(step_s=20), "slow", "", 190),
        (dict(step_s=5, loss=11.1), "departed", "its loss was 11.1, and that of trial 1 was 11", 200),
        (dict(step_s=5, loss=None), "departed", "no finite loss", 200),
        (dict(step_s=5, norm=1.0), "departed", "its gradient norm was 1,", 200),
    ],
)
def test_a_bad_trial_costs_a_bounded_time_is_reported_and_never_wins(out, fault, outcome, cause, most_s):
    tuning, _, lines = conducted(out, lambda _, number: dict(step_s=10) | (fault if number == 3 else {}), **SMALL)
    bad = tuning.trials[2]
    assert (bad.outcome, tuning.state, tuning.chosen) == (outcome, "finished", "default")
    assert cause in bad.cause and bad.cause in lines[3]
    assert bad.took_s < most_s
    assert len(tuning.trials) > 8


def test_a_trial_that_hangs_as_it_exits_still_counts(out):
    tuning, *_ = conducted(out, lambda *_: dict(step_s=10, status=None), **SMALL)
    assert {trial.outcome for trial in tuning.trials} == {"measured"}


def test_another_sharding_may_differ_as_another_seed_would_and_no_more(out):
    tuning, *_ = conducted(out, lambda plan, _: dict(step_s=10, loss={4: 11, 2: 11.1, 8: 12}[plan.layout.tp]))
    by_tp = {(tuning.candidate(trial.candidate).keys["tp"], trial.outcome) for trial in tuning.trials}
    assert by_tp == {(4, "measured"), (2, "measured"), (8, "departed")}


@pytest.mark.parametrize("last", [5, -3, -2])
def test_after_a_preemption_it_goes_on_where_it_stopped(out, last):
    whole, *_ = conducted(out.with_name("whole.json"), with_a_better_way)
    last %= len(whole.trials)

    def preempted(plan, number):
        if number > last:
            raise KeyboardInterrupt
        return with_a_better_way(plan, number)

    with pytest.raises(KeyboardInterrupt):
        conducted(out, preempted)
    [saved] = read_tuned_file(out).tunings
    assert (saved.state, len(saved.trials)) == ("running", last)
    tuning, launcher, _ = conducted(out, with_a_better_way, earlier=TunedFile([saved]))
    assert tuning.chosen == whole.chosen
    assert len(launcher.plans) <= len(whole.trials) - last + 1  # half a pair of repeats is run again
    assert read_tuned_file(out).tunings == [tuning]


def test_trials_on_another_gpu_are_not_gone_on_with(out):
    earlier, *_ = conducted(out, with_a_better_way, minutes=30)
    tuning, launcher, _ = conducted(out, lambda *_: dict(step_s=5), "b200", earlier=TunedFile([earlier]), **SMALL)
    assert len(tuning.trials) == len(launcher.plans)
    assert read_tuned_file(out).tunings == [earlier, tuning]


@pytest.mark.parametrize("minutes", [1, 10, 45])
def test_it_ends_with_its_budget(out, minutes):
    tuning, launcher, _ = conducted(out, with_a_better_way, minutes=minutes)
    assert launcher.clock.now <= 60 * minutes + 10
    assert tuning.state == ("failed" if minutes == 1 else "out_of_time")
    assert "budget ended" in tuning.verdict


def test_an_answer_stays_until_a_new_tuning_has_finished(out):
    first, *_ = conducted(out, with_a_better_way)
    failed, *_ = conducted(out, lambda *_: dict(step_s=1, steps=0, status=1))
    assert read_tuned_file(out).tunings == [first, failed]
    short, *_ = conducted(out, with_a_better_way, minutes=20)
    assert read_tuned_file(out).tunings == [first, short]
    second, *_ = conducted(out, lambda *_: dict(step_s=10))
    assert read_tuned_file(out).tunings == [second]
