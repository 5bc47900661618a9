import pytest

from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.rules.variables import ALLOCATOR, CONNECTIONS, MANAGED, NEWER_ALLOCATOR
from tests.support.plans import codes, plan_of

pytestmark = pytest.mark.quick

UNSHARDED = dict(name="gpt3_5b", tp=1, cp=1, fsdp=False)
FSDP_WITH_TP = dict(fsdp=True, tp=2)


@pytest.mark.parametrize(
    ("job", "connections"),
    [
        (dict(gpu="a100", tp=8), "1"),
        (dict(gpu="h100"), "1"),
        (dict(gpu="h100", name="llama3_8b"), "1"),  # CP alone
        (dict(gpu="b200"), "32"),
        (dict(gpu="gb300", tp=2), "32"),
        (dict(gpu="h100", **UNSHARDED), "8"),
        (dict(gpu="h100", **FSDP_WITH_TP), "8"),
        (dict(gpu="b200", **FSDP_WITH_TP), "32"),
        (dict(gpu="h100", config={"pipeline_model_parallel_comm_backend": "ucc"}), "8"),
    ],
)
def test_connections(job, connections):
    assert plan_of(**job).env[CONNECTIONS] == connections


@pytest.mark.parametrize("job", [UNSHARDED, FSDP_WITH_TP, dict(gpu="b200")])
def test_an_inherited_1_is_corrected_with_a_note(job):
    plan = plan_of(hardware={"inherited_env": {CONNECTIONS: "1"}}, **job)
    assert plan.env[CONNECTIONS] != "1"
    assert "connections-corrected" in codes(plan, "note")


def test_the_users_value_stays_with_a_warning_unless_it_cannot_work():
    plan = plan_of(gpu="b200", request={"env": {CONNECTIONS: "1"}})
    assert (plan.env[CONNECTIONS], plan.origins[CONNECTIONS]) == ("1", "user")
    assert "connections" in codes(plan, "warning")
    assert "connections" in codes(plan_of(request={"env": {CONNECTIONS: "1"}}, **FSDP_WITH_TP), "error")


def test_a_sites_own_tuning_stays():
    plan = plan_of(gpu="gb200", hardware={"inherited_env": {"NCCL_NET_GDR_LEVEL": "SYS"}})
    assert (plan.env["NCCL_NET_GDR_LEVEL"], plan.env["NCCL_NET_GDR_C2C"]) == ("SYS", "1")


def test_the_plugins_options():
    env = plan_of(request={"layernorm_sm_margin": 8, "p2p_chunk_size": 4096}).env
    assert (env["NVTE_BWD_LAYERNORM_SM_MARGIN"], env["NCCL_P2P_NET_CHUNKSIZE"]) == ("8", "4096")
    env = plan_of("llama3_8b", request={"layernorm_sm_margin": None, "p2p_chunk_size": 4096}).env
    assert not {"NVTE_FWD_LAYERNORM_SM_MARGIN", "NCCL_P2P_NET_CHUNKSIZE"} & env.keys()


def test_buffer_registration():
    env = plan_of("llama3_8b", precision="fp8").env
    assert (env["NCCL_NVLS_ENABLE"], env["NCCL_CTA_POLICY"], ALLOCATOR in env) == ("1", "1", False)


def test_cuda_graphs_take_only_expandable_segments_from_an_inherited_setting():
    plan = plan_of(gpu="b200", hardware={"inherited_env": {ALLOCATOR: "max_split_size_mb:64,expandable_segments:True"}})
    assert plan.layout.cuda_graphs
    assert plan.env[ALLOCATOR] == "max_split_size_mb:64"


def test_the_users_expandable_segments_win_over_a_variants_graphs_but_not_over_their_own():
    users = {"env": {ALLOCATOR: "expandable_segments:True"}}
    plan = plan_of(gpu="b200", request=users)
    assert (plan.ok, plan.layout.cuda_graphs, plan.layout.tp) == (True, False, 2)
    assert codes(plan_of(gpu="b200", cuda_graphs=True, request=users), "error") == {"expandable-segments"}


def test_the_allocators_newer_name_counts_as_much():
    expands, other = {NEWER_ALLOCATOR: "expandable_segments:True"}, {NEWER_ALLOCATOR: "max_split_size_mb:64"}
    assert codes(plan_of(gpu="b200", cuda_graphs=True, request={"env": expands}), "error") == {"expandable-segments"}
    assert not plan_of(gpu="b200", request={"env": expands}).layout.cuda_graphs
    assert plan_of(gpu="b200", hardware={"inherited_env": expands}).env[ALLOCATOR] == ""
    assert plan_of(hardware={"inherited_env": other}).env[ALLOCATOR] == "max_split_size_mb:64"
    images = {"inherited_env": {ALLOCATOR: "garbage_collection_threshold:0.8"}}
    assert plan_of(hardware=images, request={"env": other}).env[ALLOCATOR] == "max_split_size_mb:64"
    assert "allocator-twice" in codes(plan_of(request={"env": other | images["inherited_env"]}), "warning")


def test_attention_variables_give_way_to_a_chosen_backend():
    assert "NVTE_FUSED_ATTN" in plan_of().env
    assert "NVTE_FUSED_ATTN" not in plan_of(config={"attention_backend": "flash"}).env


@pytest.mark.parametrize(("gpu", "value"), [("h100", "true"), ("a100", "0")])
def test_a_skip_multicast_that_te_would_choke_on(gpu, value):
    assert "skip-multicast" in codes(plan_of(gpu=gpu, tp=8, request={"env": {"UB_SKIPMC": value}}), "error")


def test_every_variable_is_declared():
    """Only declared variables reach a container, and only they are read from the executor."""
    jobs = [dict(gpu=gpu, tp=8) for gpu in GPUS] + [
        dict(name="llama3_8b", precision="fp8", deterministic=True, hardware={"torch_version": (2, 7)}),
        dict(name="nemotron4_340b"),
        dict(job={"framework": "bridge"}),
    ]
    assert {name for job in jobs for name in plan_of(**job).env} == set(MANAGED) - {NEWER_ALLOCATOR}
