"""Which row a name or a driver's answer reaches, and what is planned on it."""

import pytest

from nemo_overlap.node.probe import Probe
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.gpu_names import normal
from nemo_overlap.plan.records.hardware import GPUS, Hardware, gpu_named, identify
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resolve import resolve
from tests.support.plans import codes, message, plan_of

pytestmark = pytest.mark.quick

LISTED = {
    "H20": "h20",
    "H20 NVL16": "h20",
    "H20-3e": "h20-3e",
    "H200": "h200",
    "H200 NVL": "h200-nvl",
    "GH200 480GB": "gh200",
    "GB200": "gb200",
    "B300 SXM6 AC": "b300",
    "A100-SXM4-40GB": "a100-40gb",
    "A100-PCIE-40GB": "a100-pcie-40gb",
    "A100-SXM-64GB": "a100-64gb",
    "PG506-232": "a100",
    "PG509-210": "a100",
    "A800-SXM4-80GB": "a800",
    "A800-SXM4-40GB": "a800-40gb",
    "A800 80GB PCIe": "a100-pcie",
    "A800 80GB PCIe LC": "a100-pcie",
    "A800 40GB Active": "a100-pcie-40gb",
    "h100 pcie": "h100-pcie",
    "H800 PCIe": "h100-pcie",
    "H800 NVL": "h100-nvl",
    "L40": "l40",
    "L20": "l20",
    "A40": "a40",
    "A30": "a30",
}
OTHER_PRODUCTS = """NVIDIA A10, NVIDIA A10G, NVIDIA GB10, NVIDIA GeForce RTX 4090, NVIDIA GeForce RTX 5090, NVIDIA L4,
    NVIDIA RTX 6000 Ada Generation, NVIDIA RTX A6000, Tesla T4, Tesla V100-SXM2-32GB, RTX 6000, B100, L2, A16,
    H100 NVL16, A100X, GH100, MI300X"""


def plan_on(gpu, name="llama3_70b"):
    return resolve(plan_of(name).job, Hardware(gpu), Request())


def refusal(name):
    with pytest.raises(JobError, match="unknown-gpu") as raised:
        gpu_named(name)
    return str(raised.value)


@pytest.mark.parametrize(("name", "key"), LISTED.items())
def test_gpu_names(name, key):
    assert gpu_named(f"NVIDIA {name}").key == key


def test_no_two_rows_share_a_name():
    names = [normal(name) for gpu in GPUS.values() for name in (gpu.key, *gpu.names)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("name", [name.strip() for name in OTHER_PRODUCTS.split(",")])
def test_a_hint_never_names_another_product(name):
    assert "Did you mean" not in refusal(name)
    assert "gpu=auto" in refusal(name)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hl00", "h100"),
        ("H 200", "h200"),
        ("h100nvl", "h100-nvl"),
        ("H100 80GB", "h100"),
        ("A100 80GB", "a100 or a100-pcie"),
    ],
)
def test_a_hint_mends_a_misspelt_or_shortened_name(typed, meant):
    assert f"Did you mean {meant}?" in refusal(typed)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_a_row_is_reached_by_its_key_and_by_what_nvml_or_torch_report(gpu):
    for more_mib in (-730, 0, 820):
        for name in (gpu.key, *gpu.names):
            assert Probe(name, gpu.capability, int(gpu.memory_gib * 1024) + more_mib, 8).gpu is gpu


def test_a_card_with_its_ecc_off_is_the_same_card():
    assert identify("NVIDIA L40S", (8, 9), 46068 * 16 // 15) is GPUS["l40s"]


def test_the_plain_h100_with_64_gb_is_not_our_h100():
    gpu = identify("NVIDIA H100", (9, 0), 65_247)
    assert (gpu.key, gpu.memory_gib, gpu.like) == ("h100-less-memory", 64, "h100")
    assert (gpu.nvlink_domain, gpu.nvlink_gb_per_s, gpu.bf16_tflops) == (8, 450, None)
    plan, on_80_gb = plan_on(gpu, "gpt3_20b"), plan_of("gpt3_20b")
    assert plan.ok
    assert plan.estimate["memory_with_head_room_gib"] <= 64 < on_80_gb.estimate["memory_with_head_room_gib"]
    assert "64 GiB and an NVLink domain of 8" in message(plan, "unlisted-gpu")


def test_a_known_name_with_other_memory_takes_the_links_that_the_node_has():
    four, none = (identify("NVIDIA H100", (9, 0), 95_830, domain) for domain in (4, 1))
    assert (four.key, four.nvlink_domain, four.multicast) == ("h100-more-memory", 4, False)
    assert (none.nvlink_domain, none.nvlink_gb_per_s) == (1, 0)
    assert identify("NVIDIA GB200", (10, 0), 150_000, 4).nvlink_domain == 72


def test_an_unknown_gpu_gets_no_rate_and_one_row_on_all_nodes():
    gpu = identify("NVIDIA X900", (13, 0), 300_000)
    assert (gpu.bf16_tflops, gpu.blackwell_or_newer, gpu.like) == (None, True, "b200")
    assert gpu == identify("NVIDIA X900", (13, 0), 299_990)


@pytest.mark.parametrize(("domain", "said"), [(None, "no NVLink"), (1, "no NVLink"), (8, "domain of 8"), (16, "of 16")])
def test_an_unknown_gpu_gets_tp_overlap_where_it_has_nvlink(domain, said):
    gpu = identify("NVIDIA X1", (9, 0), 81_559, domain)
    plan = plan_on(gpu)
    assert (plan.ok, gpu.rack_scale, plan.estimate["step_s"]) == (True, False, None)
    assert plan.settings["tp_comm_overlap"] == (said != "no NVLink") == (plan.env.get("UB_SKIPMC") == "1")
    assert said in message(plan, "unlisted-gpu")


@pytest.mark.parametrize("capability", [(7, 0), (8, 6), (8, 9), (10, 0), (12, 0), (13, 0)])
def test_links_have_a_rate_in_every_generation(capability):
    assert identify("NVIDIA X1", capability, 81_559, 2).nvlink_gb_per_s > 0


@pytest.mark.parametrize(
    ("key", "seen", "planned"),
    [("h200-nvl", 4, 4), ("h100-nvl", 1, 1), ("h100-nvl", None, 2), ("a100-pcie", 2, 2), ("h100", 4, 8)],
)
def test_only_a_card_with_optional_bridges_takes_its_domain_from_the_node(key, seen, planned):
    gpu = identify(key, GPUS[key].capability, int(GPUS[key].memory_gib * 1024), seen)
    assert (gpu.key, gpu.nvlink_domain, bool(gpu.nvlink_gb_per_s)) == (key, planned, planned > 1)


def test_mxfp8_ends_below_capability_12():
    plan = plan_of("llama3_8b", "rtx-pro-6000", precision="mxfp8")
    assert "precision-unsupported" in codes(plan, "error")
    assert message(plan, "precision-unsupported").endswith("one of b200, gb200, b300, gb300.")
    assert not identify("NVIDIA X900", (13, 0), 300_000).supports("mxfp8")
    assert GPUS["rtx-pro-6000"].supports("fp8")


def test_gb300_has_a_nic_of_800_gbps_for_each_gpu():
    assert GPUS["gb300"].link_gbps == 800
