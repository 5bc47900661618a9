"""The order of passes that the planner replays, against the one that Megatron's schedule is built from."""

import pytest
from megatron.core.pipeline_parallel import schedules

from nemo_overlap.plan.estimate import replay


@pytest.mark.parametrize(("pp", "vp", "count", "group"), [(2, 2, 4, 2), (4, 3, 8, 4), (4, 2, 4, 4), (3, 2, 11, 4)])
def test_each_rank_runs_its_chunks_in_megatrons_order(monkeypatch, pp, vp, count, group):
    passes = list(zip(*replay._order(pp, vp, count, group), strict=True))
    table = schedules.get_schedule_table(count, vp, group)
    state = schedules.parallel_state
    monkeypatch.setattr(state, "get_pipeline_model_parallel_world_size", lambda: pp)
    monkeypatch.setattr(state, "get_virtual_pipeline_model_parallel_world_size", lambda: vp)
    for rank in range(pp):
        monkeypatch.setattr(state, "get_pipeline_model_parallel_rank", lambda rank=rank: rank)
        _, _, warm_up, _ = schedules.get_pp_rank_microbatches(count, vp, group)
        # Megatron numbers a rank's chunks from 1, and negates the number for a backward pass.
        ours = [(which // pp % vp + 1) * (1 if which < pp * vp else -1) for on, _, which in passes if on == rank]
        assert ours == schedules.convert_schedule_table_to_order(warm_up, vp, table)
