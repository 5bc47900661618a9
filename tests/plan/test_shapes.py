"""The search keeps clear of layouts that the rules on shapes refuse. tests/preflight/test_agreement.py judges those."""

import pytest

from nemo_overlap.plan.estimate.stages import chunk_layers
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.parsing.pipeline_split import parse_chunks, pipeline_split
from tests.support.plans import codes, job_and_request, layout_of, message, plan_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("gpu", "precision", "multiple"), [("h100", "fp8", 8), ("b200", "mxfp8", 32)])
def test_each_rank_gets_rows_that_fp8_can_take(gpu, precision, multiple):
    plan = plan_of("llama3_70b", gpu, precision=precision, seq_length=4080, num_nodes=16)
    assert plan.ok
    assert plan.layout.tokens_per_micro_batch(plan.job) // plan.layout.tp % multiple == 0


def test_only_a_larger_micro_batch_may_have_such_rows():
    plan = plan_of("llama3_8b", precision="fp8", seq_length=4092, dir="/runs", save_every=10)
    assert (plan.ok, plan.layout.micro_batch_size % 2) == (True, 0)


def test_a_sliding_window_gets_no_ring():
    plan = plan_of("llama3_8b", seq_length=131072, num_nodes=8, config=dict(window_size=[4096, 0]))
    assert plan.ok
    assert plan.context.ring == 1 < plan.layout.cp


def test_a_window_over_the_whole_sequence_is_none():
    assert plan_of("llama3_8b", tp=8, cp=2, num_nodes=2, config=dict(window_size=[-1, 0])).ok


def test_latent_attention_gets_no_all_to_all():
    plan = plan_of("llama3_8b", cp=2, config=dict(multi_latent_attention=True, cp_comm_type="a2a"))
    assert "cp_comm_type='p2p'" in message(plan, "cp-attention")


def test_the_replicas_divide_into_the_optimizers_instances():
    plan = plan_of("llama3_70b", "b200", num_nodes=16, optimizer_instances=16)
    assert (plan.ok, plan.layout.replicas % 16) == (True, 0)


def test_a_written_layout_decides_vp_and_takes_the_place_of_counted_ends():
    plan = plan_of("llama31_405b", num_nodes=128, pp=8, pipeline_split="Et*3|(t*4|)*30t*3L")
    assert (plan.ok, plan.layout.vp, plan.layout.embedding_as_layer) == (True, 4, False)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Et*16|t*16", "in that order"),
        ("Et*16|t*16|L", "must divide by PP 2"),
    ],
)
def test_a_wrong_layout_is_explained(written, said):
    assert said in message(plan_of("llama3_8b", pp=2, vp=1, pipeline_split=written), "pipeline-layout")


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Et*16|t*16x|L", "not 'x'"),
        ("Et*99999|L", "not '\\*'"),
        ("E(t*9999|)*9999L", "at most 100,000 letters"),
        ("evn", "must be auto, even, or a layout"),
        ([["embedding", "layer"]], "embedding, decoder"),
    ],
)
def test_a_malformed_layout_is_refused_as_it_is_read(written, said):
    with pytest.raises(JobError, match=said):
        job_and_request(pipeline_split=written)


def test_both_forms_of_a_layout_agree():
    as_lists = [["embedding", "decoder"], [], ["Decoder", "decoder", "mtp", "loss"]]
    assert parse_chunks(pipeline_split(as_lists)) == parse_chunks(pipeline_split("Et||t*2,mL")) == ("Et", "", "ttmL")


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (dict(pp=4, vp=2), {4}),
        (dict(pp=2, embedding_as_layer=True, loss_as_layer=True), {16}),
        (dict(pp=3, loss_as_layer=True), {10, 11}),
        (dict(pp=4, vp=2, first_stage_layers=2), {1, 5}),
        (dict(pp=2, pipeline_split="Et*20|t*12L"), {12, 20}),
    ],
)
def test_chunk_sizes(values, sizes):
    job, _ = job_and_request("llama3_8b")
    assert set(chunk_layers(job, layout_of(job, values))) == sizes


def test_a_number_of_layers_to_recompute_is_not_dropped_in_silence():
    assert codes(plan_of("llama3_8b", config=dict(recompute_num_layers=4))) == {"recompute-fields"}
