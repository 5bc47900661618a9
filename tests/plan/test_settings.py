"""The table of settings, and what comes from it."""

from collections import Counter
from dataclasses import replace

import pytest

from nemo_overlap.plan.keys import CALLBACK_KEYS, KEYS, MATHEMATICS, SETTINGS, STATE
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.recipes import llama3_70b_perf
from tests.support.commands import command
from tests.support.plans import codes, job_and_request, plan_of

pytestmark = pytest.mark.quick


def test_no_two_settings_share_a_name():
    assert [name for name, count in Counter(setting.name for setting in SETTINGS).items() if count > 1] == []


def test_each_key_is_in_a_factorys_docstring_and_in_the_help():
    shown = " ".join(command("nemo-overlap", "explain", "--help").stdout.split())
    for name, key in KEYS.items():
        assert key.doc, name
        assert f"{name}: {key.doc}." in llama3_70b_perf.__doc__
        assert f"{name}: {key.doc.replace('`', '')}." in shown
    assert "seed: Seeds the weights and the data. Default: 1234." in shown


def test_what_a_resumed_run_keeps():
    """Written out, so that a declaration cannot lose its `kept` unseen."""
    mathematics = """global_batch_size seq_length precision grad_reduce_in_fp32 max_steps lr seed data_path tokenizer
        token_dropping tokens min_lr warmup_steps lr_schedule weight_decay"""
    state = """tp pp vp cp ep etp fsdp embedding_as_layer loss_as_layer first_stage_layers last_stage_layers
        pipeline_split optimizer_instances moe_grouped_gemm overlap_grad_reduce bucket_size"""
    assert {setting.name for setting in MATHEMATICS} == set(mathematics.split())
    assert {setting.name for setting in STATE} == set(state.split())
    assert set(CALLBACK_KEYS) <= set(KEYS)


def test_only_what_the_user_set_has_that_origin():
    plan = plan_of(tp=8, bucket_size="64M", config={"log_every_n_steps": 5})
    set_by_user = {name for name, origin in plan.origins.items() if origin == "user"}
    assert set_by_user == {"tp", "bucket_size", "log_every_n_steps"}


def test_uneven_stages_are_part_of_the_plan():
    layout = dict(tp=8, pp=4, vp=1, cp=1)
    one, other = (plan_of(**layout, config=dict(first_stage_layers=layers)) for layers in (26, 20))
    assert one.fingerprint != other.fingerprint
    assert (one.to_dict()["layout"]["first_stage_layers"], one.origins["first_stage_layers"]) == (26, "user")
    assert "first_stage_layers" not in plan_of(**layout).to_dict()["layout"]


def test_the_search_sees_the_users_overlap_settings():
    job = dict(name="gpt3_20b", num_nodes=3, overlap_grad_reduce=False)
    searched = plan_of(**job)
    blind = plan_of("gpt3_20b", num_nodes=3).layout
    sizes = {name: getattr(blind, name) for name in ("tp", "pp", "vp", "cp", "fsdp", "micro_batch_size")}
    assert searched.estimate["step_s"] < plan_of(**job, **sizes).estimate["step_s"]


def test_the_search_avoids_a_schedule_that_the_users_settings_forbid():
    assert plan_of(num_nodes=12).layout.interleaved
    plan = plan_of(num_nodes=12, overlap_p2p_comm=False, pp=2)
    assert (plan.layout.vp, codes(plan, "error")) == (1, set())


def test_the_search_prices_the_bucket_that_the_rule_gives():
    job, request = job_and_request("gpt3_20b", num_nodes=3)
    layout = plan_of("gpt3_20b", num_nodes=3).layout
    for mode, size in {"tuned": plan_of("gpt3_20b", num_nodes=3).overlap.bucket_size, "callback": 2**27}.items():
        expected = expected_overlaps(job, Hardware(GPUS["h100"]), replace(request, mode=mode), layout)
        assert expected.overlaps.bucket_size == size
