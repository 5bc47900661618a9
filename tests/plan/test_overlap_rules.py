import pytest

from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from tests.support.plans import codes, message, plan_of

pytestmark = pytest.mark.quick

STOCK = {"mode": "stock"}
TP_16 = dict(name="gpt3_175b", tp=16, pp=4, vp=2)
NO_PIPELINE = dict(name="llama3_8b", tp=2, pp=1, cp=1, fsdp=False)


def test_the_main_job():
    plan = plan_of()
    settings = dict(plan.settings)
    assert settings.pop("tp_comm_overlap_cfg") == PRESETS[0].table
    assert settings.pop("bucket_size") > 1024**2
    assert settings == {
        "ep_overlap": False,
        "overlap_p2p_comm_warmup_flush": False,
        "tp_comm_overlap": True,
        "tp_comm_bootstrap_backend": "nccl",
        "overlap_p2p_comm": True,
        "batch_p2p_comm": False,
        "overlap_grad_reduce": True,
        "overlap_param_gather": True,
        "overlap_param_gather_with_optimizer_step": False,
        "align_param_gather": True,
        "defer_embedding_wgrad_compute": True,
        "wgrad_deferral_limit": 22,
    }
    assert plan.ok
    assert all(plan.reasons[name] for section in plan.sections().values() for name in section)


@pytest.mark.parametrize(
    ("code", "job"),
    [
        ("tp-overlap-needs-tp", dict(name="llama3_8b")),
        ("tp-overlap-needs-sequence-parallel", dict(gpu="b200", sequence_parallel=False)),
        ("tp-overlap-needs-te", dict(name="gpt3_175b", hardware={"transformer_engine": False})),
        ("tp-overlap-latent-attention", dict(config={"multi_latent_attention": True})),
        ("tp-overlap-beyond-nvlink", TP_16),
        ("tp-overlap-beyond-nvlink", dict(tp=8, num_gpus_per_node=4)),
        ("tp-overlap-beyond-nvlink", dict(gpu="h100-pcie", tp=4)),
        ("tp-overlap-beyond-nvlink", dict(gpu="gb200", hardware={"split_tp_group": "n1, n2"}, **TP_16)),
        ("tp-overlap-variable-length", dict(job={"ragged_batches": True})),
        ("tp-overlap-variable-length", dict(config={"variable_seq_lengths": True})),
        ("tp-overlap-quantiser", dict(precision="fp8_block")),
        ("tp-overlap-quantiser", dict(gpu="gb200", precision="nvfp4", tp=4)),
        ("tp-overlap-quantiser", dict(gpu="b200", precision="mxfp8", tp=4, cp=1, micro_batch_size=1, seq_length=4224)),
        ("tp-overlap-te-version", dict(hardware={"te_version": (2, 1)})),
        (
            "tp-overlap-two-precisions",
            dict(precision="fp8", config={"first_last_layers_bf16": True}, hardware={"te_version": (2, 7)}),
        ),
    ],
)
def test_tp_overlap_that_cannot_run_is_off_and_a_request_for_it_is_answered(code, job):
    unasked, asked = plan_of(**job), plan_of(tp_comm_overlap=True, **job)
    assert not unasked.settings["tp_comm_overlap"]
    never_expected = code.startswith(("tp-overlap-needs", "tp-overlap-latent")) or job.get("gpu") == "h100-pcie"
    assert (code in codes(unasked, "warning")) != never_expected
    assert code not in codes(plan_of(tp_comm_overlap=False, **job))
    assert not asked.settings["tp_comm_overlap"]
    assert asked.settings["tp_comm_overlap_cfg"] is None
    assert code in codes(asked, "warning")
    assert asked.ok
    assert code in codes(plan_of(tp_comm_overlap=True, strict=True, **job), "error")


@pytest.mark.parametrize(
    ("detail", "switch"),
    [
        (dict(wgrad_deferral_limit=5), "defer_embedding_wgrad_compute"),
        (dict(tp_comm_overlap_cfg={"qkv_fprop": {"method": "ring_exchange"}}), "tp_comm_overlap"),
    ],
)
def test_a_detail_of_an_overlap_that_is_off_is_answered(detail, switch):
    assert f"ask for {switch}=True" in message(plan_of("mixtral_8x7b", **detail), "setting-unused")
    assert codes(plan_of("mixtral_8x7b", **detail, **{switch: False})) == set()


def test_a_tp_size_without_a_kernel():
    from dataclasses import replace

    model = replace(plan_of("gpt3_175b").job.model, vocab=6 * 8192)
    plan = plan_of(
        "gpt3_175b",
        tp=6,
        num_gpus_per_node=6,
        num_nodes=32,
        seq_length=1536,
        tp_comm_overlap=True,
        job={"model": model},
    )
    assert "tp-overlap-no-kernel" in codes(plan, "warning")


def test_tp_16_fits_a_rack():
    assert plan_of(gpu="gb200", **TP_16).settings["tp_comm_overlap"]


@pytest.mark.parametrize(("gpu", "skips"), [("a100", True), ("h100", False)])
def test_cuda_ipc_stands_in_for_multicast(gpu, skips):
    plan = plan_of(gpu=gpu, tp=8)
    assert plan.settings["tp_comm_overlap"]
    assert (plan.env.get("UB_SKIPMC") == "1") == skips


def test_mpi_bootstrap_is_refused_under_torchrun_only():
    assert plan_of(tp_comm_bootstrap_backend="mpi").ok
    assert codes(plan_of(tp_comm_bootstrap_backend="mpi", job={"launcher": "torchrun"}), "error") == {
        "mpi-under-torchrun"
    }


@pytest.mark.parametrize(
    ("job", "made_for", "origin"),
    [
        (dict(), "Llama 3 70B on h100 in bf16", "published"),
        (dict(precision="fp8"), "Llama 3 70B on h100 in fp8", "published"),
        (dict(gpu="b200"), "Llama 3 70B on b200 in bf16", "published"),
        (dict(gpu="gb200", name="llama31_405b"), "Llama 3.1 405B on b200 in bf16", "derived"),
        (dict(name="nemotron4_15b"), "GPT-3 20B on h100 in bf16", "derived"),
        (dict(name="llama31_405b", gpu="gb200", precision="fp8", tp=2), "Llama 3.1 405B on b200 in fp8", "derived"),
    ],
)
def test_the_table_follows_gpu_precision_and_shape(job, made_for, origin):
    plan = plan_of(**job)
    assert plan.settings["tp_comm_overlap_cfg"] == next(
        p.table for p in PRESETS if made_for in str(p) and not p.adapters
    )
    assert made_for in plan.reasons["tp_comm_overlap_cfg"]
    assert plan.origins["tp_comm_overlap_cfg"] == origin


def test_an_fp8_reduce_scatter_stays_only_where_it_was_measured():
    assert plan_of("gpt3_20b", precision="fp8").settings["tp_comm_overlap_cfg"]["fc2_fprop"]["fp8_buf"]
    assert not plan_of("nemotron4_15b", precision="fp8").settings["tp_comm_overlap_cfg"]["fc2_fprop"]["fp8_buf"]


def test_adapters_get_a_table_without_weight_gradients():
    table = plan_of(precision="fp8", tp_comm_overlap=True, job={"adapters": True}).settings["tp_comm_overlap_cfg"]
    assert table["fc1_dgrad"]["method"] == "pipeline"
    assert "fc1_wgrad" not in table


def test_the_users_table_stays_but_another_gpus_preset_is_pointed_out():
    plan = plan_of(gpu="b200", tp_comm_overlap_cfg=PRESETS[0].table)
    assert plan.settings["tp_comm_overlap_cfg"] == PRESETS[0].table
    assert "GPU b200" in message(plan, "table-mismatch")
    assert "table-mismatch" not in codes(plan_of(tp_comm_overlap_cfg=PRESETS[0].table))


@pytest.mark.parametrize(
    "job",
    [
        dict(tp_comm_overlap_cfg={"proj_fprop": {"method": "pipeline", "num_splits": 3}}),
        dict(tp_comm_overlap_cfg={"proj_fprop": {"atomic_gemm": True}}),
        dict(tp_comm_overlap_cfg={"qkv_fprop": {"atomic_gemm": True}}, precision="fp8"),
        dict(tp_comm_overlap_cfg={"fc1_dgrad": {"method": "pipeline"}, "fc1_wgrad": {"num_sm": 2}}),
        dict(config={"tp_comm_overlap_rs_dgrad": True}),
    ],
)
def test_a_table_that_te_would_mishandle(job):
    assert codes(plan_of(**job), "error") == {"table-conflict"}


@pytest.mark.parametrize(
    ("job", "overlapped", "batched"),
    [
        (dict(), True, False),
        (dict(pp=4, vp=1), False, True),
        (NO_PIPELINE, False, False),
        (dict(overlap_p2p_comm=False), False, True),
        (dict(batch_p2p_comm=True), False, True),
    ],
)
def test_p2p(job, overlapped, batched):
    plan = plan_of(**job)
    assert (plan.settings["overlap_p2p_comm"], plan.settings["batch_p2p_comm"], plan.ok) == (overlapped, batched, True)


@pytest.mark.parametrize(
    ("code", "job"),
    [
        ("p2p-both", dict(overlap_p2p_comm=True, batch_p2p_comm=True)),
        ("p2p-both", dict(batch_p2p_comm=True, request=STOCK)),
        ("p2p-overlap-needs-vp", dict(pp=4, vp=1, overlap_p2p_comm=True)),
        ("interleaving-needs-p2p-overlap", dict(pp=2, vp=2, overlap_p2p_comm=False)),
        ("warmup-flush-needs-p2p-overlap", dict(pp=4, vp=1, overlap_p2p_comm_warmup_flush=True)),
        ("param-overlap-needs-grad-overlap", dict(overlap_param_gather=True, overlap_grad_reduce=False)),
        ("deferral-limit", dict(wgrad_deferral_limit=1)),
        ("deferral-limit", dict(wgrad_deferral_limit=-1)),
        ("reshardable-with-buckets", dict(bucket_size="1e8", config={"ckpt_optim_fully_reshardable": True})),
    ],
)
def test_a_request_that_would_crash_or_corrupt_is_an_error(code, job):
    assert code in codes(plan_of(**job), "error")


@pytest.mark.parametrize(
    ("code", "job"),
    [
        ("deferral-needs-pp", NO_PIPELINE),
        ("deferral-needs-fusion", dict(hardware={"apex": False})),
        ("deferral-needs-fusion", dict(config={"gradient_accumulation_fusion": False})),
        ("deferral-needs-te", dict(name="gpt3_175b", hardware={"transformer_engine": False})),
        ("deferral-limit", dict(tp=4, pp=4, cp=2, vp=1, global_batch_size=2)),
        ("deferral-not-exact", dict(config={"mtp_num_layers": 1})),
    ],
)
def test_deferral_is_off_where_it_is_not_safe(code, job):
    plan = plan_of(defer_embedding_wgrad_compute=True, **job)
    assert (plan.settings["defer_embedding_wgrad_compute"], plan.settings["wgrad_deferral_limit"]) == (False, 0)
    assert code in codes(plan, "warning")


def test_deferral_with_gradient_overlap_is_refused_without_our_callback():
    asked = dict(defer_embedding_wgrad_compute=True, wgrad_deferral_limit=22, request=STOCK)
    assert codes(plan_of(**asked), "error") == {"deferral-not-exact"}
    assert plan_of(overlap_grad_reduce=False, **asked).ok


def test_deferral_asked_for_alone_gets_a_valid_limit():
    assert plan_of("mixtral_8x7b", defer_embedding_wgrad_compute=True).settings["wgrad_deferral_limit"] >= 2


def test_gradients_overlap_over_context_ranks_too():
    plan = plan_of(num_nodes=4, tp=4, pp=4, cp=2)
    assert plan.layout.dp == 1
    assert plan.settings["overlap_grad_reduce"]
    assert plan.settings["overlap_param_gather"]


@pytest.mark.parametrize(
    ("job", "reduces", "gathers", "aligns"),
    [
        (dict(tp=8, pp=8, cp=1), False, False, False),
        (dict(pp=4, vp=1), True, True, False),
        (dict(overlap_grad_reduce=False), False, False, False),
        (dict(gpu="b300", config={"use_distributed_optimizer": False}), False, False, False),
        (dict(gpu="b300", config={"use_distributed_optimizer": False}, overlap_grad_reduce=True), True, False, False),
    ],
)
def test_data_parallel_overlap(job, reduces, gathers, aligns):
    settings = plan_of(**job).settings
    assert [settings[name] for name in ("overlap_grad_reduce", "overlap_param_gather", "align_param_gather")] == [
        reduces,
        gathers,
        aligns,
    ]
    assert (settings["bucket_size"] is not None) == reduces


def test_overlap_with_the_optimizer_step_stays_off():
    plan = plan_of(overlap_param_gather_with_optimizer_step=True)
    assert not plan.settings["overlap_param_gather_with_optimizer_step"]
    assert "distributed checkpoints" in message(plan, "optimizer-step-overlap")


def test_bucket_size():
    assert plan_of(bucket_size="40_000_000").settings["bucket_size"] == 40_000_000
    assert plan_of(request={"mode": "callback"}).settings["bucket_size"] == nemo_quirks.BUCKET_SIZE
    slow, fast = (plan_of("llama3_8b", num_nodes=8, link_gbps=rate).settings["bucket_size"] for rate in (25, 800))
    assert slow < fast


def test_a_reshardable_checkpoint_gets_one_bucket():
    plan = plan_of(config={"ckpt_optim_fully_reshardable": True})
    assert plan.settings["bucket_size"] > plan.job.model.parameters
    assert "reshardable-with-buckets" in codes(plan, "warning")
