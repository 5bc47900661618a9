"""Which candidates a tuning tries."""

from dataclasses import replace

import pytest

from nemo_overlap.plan.estimate.memory import keeps_margin
from nemo_overlap.plan.keys import MATHEMATICS
from nemo_overlap.plan.parsing.userbuffer_table import read_table
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.site_network import SiteNetwork
from nemo_overlap.plan.records.tuned_file import TUNED_VARIABLES
from nemo_overlap.plan.rules.userbuffer_choice import table_errors
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from nemo_overlap.tuning import tables
from nemo_overlap.tuning.space import Space
from tests.support.plans import job_and_request, ranked

pytestmark = pytest.mark.quick


def space_of(name="llama3_70b", gpu="h100", request=None, hardware=None, **keys):
    job, asked = job_and_request(name, **keys)
    return Space(job, Hardware(GPUS[gpu], **hardware or {}), replace(asked, **request or {}))


def candidates_of(space):
    return [*space.layouts, *(each for knob in space.knobs for each in space.beside(space.default, knob))]


def knobs_of(space):
    return {knob.name for knob in space.knobs if space.beside(space.default, knob)}


@pytest.mark.parametrize("gpu", ["h100", "b200"])
@pytest.mark.parametrize("name", ["llama3_8b", "llama3_70b", "mixtral_8x7b", "gpt3_175b"])
def test_every_candidate_can_run_learns_the_same_and_differs_from_the_others(name, gpu):
    space = space_of(name, gpu, data_path="/data/web", tokenizer="llama", dir="/runs")
    everything, untuned = [space.default, *candidates_of(space)], space.untuned
    assert space.in_force(space.default) == (untuned.fingerprint, *sorted(untuned.env.items()))
    assert len({each.name for each in everything}) == len(set(map(space.in_force, everything))) == len(everything) > 8
    for each in everything:
        plan = space.plan_of(each)
        assert plan.ok
        assert plan.pins().only(MATHEMATICS).by_name == untuned.pins().only(MATHEMATICS).by_name
        assert keeps_margin(plan.job, GPUS[gpu], plan.predicted.memory)
        assert set(each.env) <= set(TUNED_VARIABLES)


def test_the_layouts_are_the_planners_best_and_those_within_its_error():
    space = space_of()
    [best] = ranked(space.untuned.job, GPUS["h100"], {}, top=1)
    assert space.plan_of(space.layouts[0]).layout == best
    slowest_s = max(each.estimated_s for each in space.layouts)
    assert slowest_s <= space.layouts[0].estimated_s * (1 + space.untuned.predicted.accuracy.p90_error)


def test_the_knobs_are_those_that_the_job_has():
    tables_and_variables = {"fprop_method", "dgrad_method", "pipeline_sms", "bulk_sms", "connections", "sm_margin"}
    of_the_pipeline = {"overlap_p2p_comm_warmup_flush", "p2p_chunk_size"}
    assert knobs_of(space_of()) == {"cuda_graphs", "bucket_size", *of_the_pipeline, *tables_and_variables}
    assert "ep_overlap" in knobs_of(space_of("mixtral_8x7b"))
    fsdp = space_of("llama3_8b", fsdp=True)
    assert {each.env.get("CUDA_DEVICE_MAX_CONNECTIONS") for each in candidates_of(fsdp)} == {None, "32"}


@pytest.mark.parametrize(
    ("stated", "knob"),
    [
        (dict(bucket_size="64M"), "bucket_size"),
        (dict(cuda_graphs=False), "cuda_graphs"),
        (dict(tp_comm_overlap_cfg={}), "bulk_sms"),
        (dict(request=dict(env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})), "connections"),
        (dict(request=dict(layernorm_sm_margin=8)), "sm_margin"),
        (dict(request=dict(p2p_chunk_size=65536)), "p2p_chunk_size"),
        (dict(hardware=dict(network=SiteNetwork({"NCCL_P2P_NET_CHUNKSIZE": "524288"}))), "p2p_chunk_size"),
    ],
)
def test_what_the_user_or_the_site_has_set_is_not_tried(stated, knob):
    assert knob not in knobs_of(space_of(**stated))


def test_layouts_keep_the_users_sizes():
    assert {each.keys["tp"] for each in space_of(tp=4).layouts} == {4}


@pytest.mark.parametrize("start", [{}, *(preset.table for preset in PRESETS if not preset.adapters)])
def test_every_table_that_the_search_can_reach_is_valid_and_keeps_the_numerics(start):
    def in_fp8(table):
        return {layer for layer, fields in table.items() if fields.get("fp8_buf")}

    job, reached = job_and_request(precision="fp8")[0], [start]
    changes = [tables.other_scatter_methods, tables.other_dgrad_methods]
    changes += [tables.other_pipeline_sms, tables.other_bulk_sms]
    for change in (each for each in changes for _ in range(3)):
        reached += [other for table in reached for _, other in change(table) if other not in reached]
    assert len(reached) > 20
    for table in reached:
        assert read_table(table) == table
        assert not list(table_errors(table, job))
        assert in_fp8(table) == in_fp8(start)
