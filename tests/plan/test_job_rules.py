import re

import pytest

from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes import RECIPES
from tests.support.plans import codes, keys_of, message, plan_of, published

pytestmark = pytest.mark.quick

H100 = dict(tp=4, pp=4, cp=2, vp=5)
RESTORES = dict(gpu="gb200", restore_from="/start", tokenizer="/tokenizer")
MOE = dict(name="mixtral_8x7b")
SHARED = {"moe_shared_expert_overlap": True, "moe_shared_expert_intermediate_size": 1024}


@pytest.mark.parametrize(
    ("code", "job", "shown"),
    [
        ("gpus-by-layout", dict(num_nodes=5, **H100), "4 x 4 x 2 = 32"),
        ("heads-by-tp", dict(tp=3), "1, 2, 4, 8"),
        ("heads-by-tp", dict(tp=16), "8 KV groups"),
        ("width-by-tp", dict(name="gpt3_175b", tp=3, num_nodes=12), "51200"),
        ("layers-by-pipeline", dict(pp=7, num_nodes=7, pipeline_split="even"), "80 layers"),
        ("layers-by-pipeline", dict(pp=4, vp=3, pipeline_split="even"), "4 x 3 = 12"),
        ("layers-by-pipeline", dict(name="llama31_405b", pp=8, vp=3, pipeline_split="even"), "128 layers"),
        ("layers-by-pipeline", dict(config={"first_stage_layers": 10}, **H100), "70"),
        ("vp-without-pp", dict(pp=1, vp=2), "VP 2"),
        ("fsdp-with-pp", dict(fsdp=True, pp=2), "PP is 2"),
        ("experts-by-ep", dict(ep=3, **MOE), "8 experts"),
        ("experts-by-ep", dict(ep=2), "none"),
        ("gpus-by-experts", dict(ep=8, etp=4, pp=4, **MOE), "= 128"),
        ("experts-need-sequence-parallel", dict(tp=2, sequence_parallel=False, **MOE), "TP 2"),
        ("sequence-by-cp", dict(seq_length=8190, **H100), "2 x CP = 4"),
        ("sequence-by-tp", dict(seq_length=8188, sequence_parallel=True, **H100), "TP x CP = 8"),
        ("batch-by-dp", dict(global_batch_size=127, **H100), "multiple of 2"),
        ("micro-batches-by-schedule", dict(global_batch_size=4, **H100), "multiple of 8"),
        ("micro-batches-by-schedule", dict(global_batch_size=12, **H100), "6 micro-batches"),
        ("recompute-layers", dict(recompute="selective", recompute_layers=2), "recompute_layers=2"),
        ("offload-conflict", dict(offload_layers=2, **H100), "PP 1"),
        ("cuda-graphs-conflict", dict(cuda_graphs=True, fsdp=True), "FSDP"),
        ("cuda-graphs-conflict", dict(cuda_graphs=True, **MOE), "token_dropping"),
        ("cuda-graphs-companions", dict(cuda_graphs=True, config={"use_te_rng_tracker": False}), "use_te_rng_tracker"),
        ("fsdp-companions", dict(gpu="gb200", config={"save_ckpt_format": "torch_dist"}), "fsdp_dtensor"),
        ("precision-unsupported", dict(gpu="a100", precision="fp8"), "precision=bf16"),
        ("precision-unsupported", dict(gpu="h100", precision="mxfp8"), "b200"),
        (
            "mxfp8-reuses-gradient-buffer",
            dict(gpu="b200", precision="mxfp8", config={"reuse_grad_buf_for_mxfp8_param_ag": True}),
            "fp8_param_gather",
        ),
        ("expert-overlap-unsupported", dict(config={"overlap_moe_expert_parallel_comm": True}, **MOE), "schedule plan"),
        ("expert-overlap-unsupported", dict(config={"delay_wgrad_compute": True}, **MOE), "delay_wgrad_compute"),
        ("shared-expert-overlap", dict(config=SHARED | {"moe_token_dispatcher_type": "allgather"}, **MOE), "alltoall"),
        ("cp-needs-te", dict(hardware={"transformer_engine": False}, request={"mode": "stock"}), "cp=1"),
        ("fsdp-checkpoint", dict(fsdp=True, **RESTORES), "fsdp=false"),
        ("cp-comm-type", dict(config={"cp_comm_type": "allgather"}), "all_gather"),
        ("cp-comm-type", dict(config={"cp_comm_type": ["p2p"] * 80}), "string"),
        ("cp-comm-type", dict(tp=8, cp=2, config={"cp_comm_type": "a2a"}), "16"),
        ("cp-hierarchy-missing", dict(config={"cp_comm_type": "a2a+p2p"}), "local shard"),
        ("out-of-memory", dict(tp=1, pp=1, cp=1, fsdp=False), "This would fit: tp="),
        ("no-layout", dict(num_nodes=1), "Node counts that work"),
    ],
)
def test_a_job_that_cannot_run_is_told_why(code, job, shown):
    plan = plan_of(**job)
    assert code in codes(plan, "error")
    assert shown in message(plan, code)


def test_all_findings_come_at_once():
    assert {"heads-by-tp", "layers-by-pipeline", "gpus-by-layout", "p2p-both"} <= codes(
        plan_of(tp=3, pp=7, overlap_p2p_comm=True, batch_p2p_comm=True), "error"
    )


def test_sequence_parallelism_without_tp_is_turned_off():
    plan = plan_of("llama3_8b", sequence_parallel=True)
    assert (plan.ok, plan.layout.sequence_parallel) == (True, False)
    assert "sequence-parallel-needs-tp" in codes(plan, "warning")


def test_a_run_that_starts_from_a_checkpoint_does_not_get_fsdp():
    plan = plan_of(**RESTORES)
    assert (plan.ok, plan.layout.fsdp, plan_of(gpu="gb200").layout.fsdp) == (True, False, True)


def test_the_user_may_know_better_than_the_memory_estimate():
    plan = plan_of(tp=1, pp=1, cp=1, fsdp=False, memory_check=False)
    assert (plan.ok, "out-of-memory" in codes(plan, "warning")) == (True, True)


def test_real_data_without_a_lasting_folder():
    data = dict(data_path="/data/text", tokenizer="gpt2")
    assert "dir-not-kept" in codes(plan_of(**data), "error")
    assert "dir-not-kept" not in codes(plan_of(dir="/runs", **data))


def test_no_published_run_is_refused():
    rows = published("published_runs.csv")
    assert len(rows) > 100
    for row in rows:
        layout = {key: row[key] for key in ("tp", "pp", "cp", "vp", "ep")} | {"micro_batch_size": row["mbs"]}
        plan = plan_of(**keys_of(row), **layout, fsdp=row["fsdp"] or None)
        assert plan.ok, (row["id"], plan.findings)


def before_launch(name, **keys):
    return resolve_before_launch(*describe(RECIPES[name], user_pins(keys)))


def test_auto_names_the_gpus_that_cannot_run_the_job():
    plan = before_launch("llama3_8b_perf", precision="fp8")
    assert (plan.ok, plan.gpu) == (True, "h100")
    assert "a100, a100-40gb" in message(plan, "gpu-auto")
    assert before_launch("llama3_8b_perf", precision="mxfp8").gpu == "b200"


def test_auto_judges_each_gpu_as_a_job_for_that_gpu_is_judged():
    keys = dict(num_nodes=2, num_gpus_per_node=8)
    said = message(before_launch("llama3_70b_perf", **keys), "gpu-auto").partition("cannot run on")[2]
    unable = {gpu for gpu in GPUS if not before_launch("llama3_70b_perf", gpu=gpu, **keys).ok}
    assert unable and set(re.findall(r"[\w-]+", said)) & set(GPUS) == unable


def test_auto_blames_no_gpu_for_a_bad_schedule():
    plan = before_launch("llama3_8b_perf", lr=1e-4, min_lr=1e-3)
    assert not plan.ok and "no-gpu-can-run" not in codes(plan)


def test_auto_refuses_a_job_that_no_gpu_can_run():
    assert {"heads-by-tp", "no-gpu-can-run"} <= codes(before_launch("llama3_70b_perf", tp=3), "error")


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("rehearsal-needs-gpu", {"cuda_graphs": True}),
        ("precision-unsupported", {"precision": "fp8"}),
    ],
)
def test_what_a_cpu_cannot_rehearse(code, keys):
    assert code in codes(before_launch("llama3_70b_perf", rehearse=True, **keys), "error")


def test_ranks_to_profile_are_not_dropped_without_a_word():
    assert "profile_ranks=0+8 traces nothing" in message(plan_of(profile_ranks="0+8"), "profile-without-steps")
    assert "profile-without-steps" not in codes(plan_of(profile_ranks="0+8", profile_steps="5-7"))
