"""The replay of Megatron's pipeline schedule, and the splits that are chosen with it."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_overlap.plan.estimate.activations import most_layers_in_flight
from nemo_overlap.plan.estimate.replay import Pipeline, least_pipeline_s, pipeline_s, replay
from nemo_overlap.plan.parsing.pipeline_split import layers_of_chunks, split_text
from nemo_overlap.plan.search.balance import balanced_splits
from tests.support.properties import seeded

pytestmark = pytest.mark.quick


def pipeline(chunks, pp, micro_batches, output=0):
    """A layer takes one second forward and two backward."""
    weights = (*chunks[:-1], chunks[-1] + output)
    return Pipeline(weights, tuple(2 * weight for weight in weights), pp, micro_batches, pp)


@pytest.mark.parametrize(("pp", "vp", "count", "output"), list(product((2, 5), (1, 3), (10, 20), (0, 4))))
def test_even_stages_take_their_work_and_a_bubble(pp, vp, count, output):
    assert replay(pipeline([2] * pp * vp, pp, count, output)).first_rank == 3 * (
        count * (2 * vp + output) + 2 * (pp - 1)
    )


def test_equal_ranks_gain_nothing_if_a_long_chunk_stalls_them():
    even, long_chunk, balanced = (
        pipeline_s(pipeline(chunks, 4, 8, output=4))
        for chunks in ([1] * 16, [2, 2, 2, 1, *[1, 1, 1, 0] * 3], [2, 2, 2, 1, 3, 3, 3, 0])
    )
    assert long_chunk > 0.98 * even  # a sum of each rank's layers would give two thirds
    assert balanced < 0.85 * even


def test_deferred_gradients_gain_no_more_than_the_flush():
    stages = pipeline([2] * 8, 4, 16, output=3)
    times = [pipeline_s(stages, deferred, weight_gradient_s=3) for deferred in (0, 2, 4, 16)]
    assert [times[0] - each for each in times] == pytest.approx([0, 6, 12, 12])


def test_deferral_costs_time_on_a_last_stage_that_has_time_to_spare():
    stages = pipeline([4, 4, 4, 0], 4, 32, output=3)
    assert pipeline_s(stages, 32, weight_gradient_s=3) > 1.1 * pipeline_s(stages)


@seeded(150)
@given(st.data(), st.integers(2, 6), st.integers(1, 4), st.integers(1, 12), st.floats(0, 5))
def test_the_shortcuts_stay_near_a_whole_replay_and_above_the_bound(data, pp, vp, groups, output):
    chunks = data.draw(st.lists(st.integers(2, 3), min_size=pp * vp, max_size=pp * vp))
    stages = pipeline(chunks, pp, groups * pp, output)
    assert pipeline_s(stages) == pytest.approx(replay(stages).first_rank, rel=0.02)
    deferred = data.draw(st.integers(0, groups * pp))
    assert least_pipeline_s(stages, groups * pp, output) <= pipeline_s(stages, deferred, output) + 1e-9


@seeded(300)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=9), st.integers(1, 18), st.floats(1, 5))
def test_a_replay_is_skipped_without_interleaving_only_where_it_would_agree(chunks, micro_batches, output):
    stages = pipeline(chunks, len(chunks), min(micro_batches, 5 * len(chunks)), output)
    assert pipeline_s(stages) == pytest.approx(replay(stages).first_rank, rel=0.005)


@pytest.mark.parametrize(("layers", "pp", "output"), [(8, 2, 4), (9, 2, 1.5), (10, 3, 2.2), (11, 3, 0.4), (12, 2, 3)])
def test_the_chosen_split_is_near_the_best_of_all(layers, pp, output):
    def seconds(chunks):
        return replay(pipeline(chunks, pp, 8 * pp, output)).first_rank

    every = (chunks for vp in (1, 2) for chunks in product(range(8), repeat=pp * vp) if sum(chunks) == layers)
    *_, chosen = balanced_splits(layers, pp, (1, 2), output, 8 * pp, pace_to_beat=99)
    assert seconds(chosen.layers) <= 1.03 * min(map(seconds, every))
    assert layers_of_chunks(split_text(chosen.layers)) == chosen.layers


@seeded(100)
@given(st.lists(st.integers(0, 6), min_size=2, max_size=5), st.integers(2, 4), st.integers(1, 4), st.data())
def test_the_layers_in_flight_are_those_of_a_walk_through_the_schedule(chunks, pp, groups, data):
    forward, backward = ([each for each in order for _ in range(pp)] * groups for order in (chunks, chunks[::-1]))
    in_flight = data.draw(st.integers(1, len(forward)))
    held = (sum(forward[: in_flight + done]) - sum(backward[:done]) for done in range(len(forward)))
    assert most_layers_in_flight(tuple(chunks), pp, in_flight, len(forward)) == max(held)
