"""What `explain` says of a job that can run, and would be faster another way, or is far from what was measured."""

import pytest

from nemo_overlap.plan.better_plans import better_plan_findings
from nemo_overlap.plan.estimate.fitted import DENSE, WITH_EXPERTS
from tests.support.plans import job_and_request, plan_of

pytestmark = pytest.mark.quick


def advice(name, gpu, **keys):
    findings = better_plan_findings(plan_of(name, gpu, **keys), job_and_request(name, gpu=gpu, **keys)[1])
    return {finding.code: finding.message for finding in findings}


def tokens_a_second(name, gpu, **keys):
    plan = plan_of(name, gpu, **keys)
    return plan.estimate["tokens_per_s_per_gpu"] * plan.job.gpus


def test_keys_that_cost_much_are_named():
    gain = tokens_a_second("llama3_8b", "b200") / tokens_a_second("llama3_8b", "b200", tp=8, recompute="full")
    assert f"{gain:.2f} times as fast" in (said := advice("llama3_8b", "b200", tp=8, recompute="full")["faster-layout"])
    assert "Drop tp=8 recompute=full" in said
    assert advice("llama3_8b", "b200") == advice("llama3_70b", "h100", tp=4) == {}


def test_fewer_nodes_that_train_more_are_named():
    assert "Set num_nodes=18" in advice("gpt3_175b", "h100", num_nodes=19)["fewer-nodes-faster"]
    assert tokens_a_second("gpt3_175b", "h100", num_nodes=18) > tokens_a_second("gpt3_175b", "h100", num_nodes=19)
    assert advice("gpt3_175b", "h100", num_nodes=12) == {}


def test_far_beyond_its_measured_size_a_variant_gives_way_to_the_search():
    plan = plan_of("nemotron4_15b", "b200", num_nodes=1024, recompute_layers=4)
    assert (plan.origins["tp"], plan.layout.recompute_layers) == ("estimated", 4)


def test_the_quoted_error_is_that_of_the_models_class():
    dense, with_experts = plan_of("llama3_70b").estimate, plan_of("mixtral_8x7b").estimate
    assert (dense["median_error"], with_experts["p90_error"]) == (DENSE.median_error, WITH_EXPERTS.p90_error)
    assert dense["unmeasured"] == with_experts["unmeasured"] == []
    far = plan_of("llama3_8b", "l40s", seq_length=32768, num_nodes=8).estimate["unmeasured"]
    assert far == ["no run was on l40s", "its sequence length is 32,768, and theirs 2,048 to 8,192"]
