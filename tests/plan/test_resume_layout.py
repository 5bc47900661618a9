"""Which layout a resumed run gets, and what its checkpoints cost the host."""

import pytest

from nemo_overlap.plan.estimate.checkpoint import checkpoint_bytes, host_bytes_per_node
from nemo_overlap.plan.keys import STATE
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.resume import FROM_THE_RECORD
from nemo_overlap.plan.resume_layout import resolve_for_checkpoint
from tests.support.plans import codes, job_and_request, message, plan_of

pytestmark = pytest.mark.quick

RUN = dict(dir="/runs", save_every=100, global_batch_size=288, num_nodes=24)
UNUSUAL = dict(tp=8, pp=4, vp=1, cp=1, bucket_size=50_000_000)


def resumed(began, gpu="h100", reshardable=True, **keys):
    before = began.pins().only([*STATE, Job.gpu, Job.num_nodes, Job.gpus_per_node]).because(FROM_THE_RECORD)
    job, request = job_and_request(gpu=gpu, **RUN | keys)
    return resolve_for_checkpoint(job, Hardware(GPUS[gpu]), request, before, reshardable)


def state_of(plan):
    return plan.pins().only(STATE).by_name


@pytest.fixture(scope="module")
def began():
    return plan_of(**RUN, **UNUSUAL)


def test_a_requeue_keeps_a_layout_that_no_rule_would_choose(began):
    plan = resumed(began)
    assert state_of(plan) == state_of(began) != state_of(plan_of(**RUN))
    assert plan.origins["tp"] == plan.origins["bucket_size"] == "record"
    assert "resumed" in codes(plan, "note")


@pytest.mark.parametrize("change", [dict(num_nodes=18), dict(gpu="b200"), dict(tp=4)])
def test_other_nodes_another_gpu_or_the_users_size_give_a_fresh_layout(began, change):
    plan = resumed(began, **change)
    assert plan.ok
    assert state_of(plan) == state_of(plan_of(**RUN | change)) != state_of(began)
    for name in ("tp", "pp", "vp"):
        now, was = state_of(plan)[name], UNUSUAL[name]
        assert (f"{name}={now} (it was {was})" in message(plan, "resharded")) == (now != was)


def test_on_more_nodes_a_layout_gives_way_only_to_a_faster_one(began):
    more = dict(num_nodes=48)
    assert resumed(began, **more).predicted.step.step_s < plan_of(**RUN | more, **UNUSUAL).predicted.step.step_s
    best = plan_of(**RUN | more)
    on_the_best = plan_of(**RUN, **{key: state_of(best)[key] for key in UNUSUAL})
    assert resumed(on_the_best, **more).origins["tp"] == "record"


def test_a_second_replica_brings_gradient_overlap():
    alone = plan_of(**RUN | dict(num_nodes=4), tp=4, pp=8, vp=5, cp=1, memory_check=False)
    assert not alone.overlap.overlap_grad_reduce
    assert resumed(alone, num_nodes=8, tp=4, pp=8, vp=5, cp=1).overlap.overlap_grad_reduce


def test_a_new_bucket_size_leaves_the_layout_alone(began):
    plan = resumed(began, bucket_size=80_000_000)
    assert state_of(plan) == state_of(began) | {"bucket_size": 80_000_000}
    assert "with bucket_size=80000000 (it was 50000000)." in message(plan, "resharded")


@pytest.mark.parametrize("change", [dict(num_nodes=18), dict(tp=4), dict(bucket_size=80_000_000)])
def test_an_old_checkpoint_is_refused_and_each_step_of_the_way_out_works(began, change):
    assert "Resume it once as it was" in message(resumed(began, reshardable=False, **change), "cannot-resume")
    assert resumed(began, reshardable=False).ok
    assert resumed(began, **change).ok


def test_the_host_holds_a_nodes_share_of_a_save_and_never_the_replicas_state(began):
    even_share = checkpoint_bytes(began.job) / began.job.num_nodes
    assert even_share <= host_bytes_per_node(began.job, began.layout) < 1.1 * even_share
    gathering = plan_of(**RUN, **UNUSUAL, config={"ckpt_optim_fully_reshardable": True}).job
    assert host_bytes_per_node(gathering, began.layout) > 12 / 14 * began.layout.dp * even_share


def test_on_many_nodes_a_conversion_needs_more_of_the_host_than_a_save():
    plan = plan_of("llama3_8b", **RUN | dict(num_nodes=36))
    assert host_bytes_per_node(plan.job, plan.layout) > 2 * checkpoint_bytes(plan.job) / 36


def test_megatrons_reshardable_format_is_warned_of_where_it_could_not_resume():
    megatrons = dict(RUN, config={"ckpt_optim_fully_reshardable": True})
    assert "Remove that setting" in message(plan_of(**megatrons), "precision-aware-resume")
    assert "precision-aware-resume" not in codes(plan_of(**megatrons, precision="fp8")) | codes(plan_of(**RUN))
