"""The real NVML bindings, over a stand-in for the driver's library."""

import json
import os
from dataclasses import asdict

import pytest

from nemo_overlap.node import probe
from nemo_overlap.node.probe import Nearest, Probe, contradictions
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.parsing.files import read_mapping
from tests.support.commands import command
from tests.support.plans import plan_of

pytestmark = pytest.mark.quick

H100 = ("NVIDIA H100 80GB HBM3", (9, 0), 81559)
FAST = {f"mlx5_{n}/1": 400 for n in range(8)}


def probed(env, first="pass"):
    """Probes in a process of its own, after the statement `first`."""
    show = "from nemo_overlap.node.probe import probe; import json; print(json.dumps(probe().to_dict()))"
    done = command("python", "-c", f"{first}; {show}", env=env)
    assert done.returncode == 0, done.stderr
    return Probe.from_dict(json.loads(done.stdout))


@pytest.mark.parametrize(("gpu", "fabric", "joined"), [("a100", 0, False), ("h100", 0, False), ("gb200", 7, True)])
def test_a_healthy_node(driver, gpu, fabric, joined):
    found = json.loads(command("nemo-overlap", "probe", "--json", env=driver.answer(gpu, fabric=fabric)).stdout)
    assert (found["gpu"], found["count"], bool(found["fabric"])) == (gpu, 8, joined)


@pytest.mark.parametrize(
    ("fault", "env", "said"),
    [
        ("none", {"FAKE_DRIVER": "/nowhere"}, "no NVIDIA driver answers"),
        ("lost", {}, "the NVIDIA driver failed"),
        ("mig", {}, "partitioned (MIG)"),
        ("odd-one", {}, "the GPUs differ (NVIDIA H100 80GB HBM3, NVIDIA L40S)"),
        ("none", {"CUDA_VISIBLE_DEVICES": ""}, "hides all 8 GPUs"),
        ("none", {"CUDA_VISIBLE_DEVICES": "1,GPU-2"}, "names GPU 1 twice"),
        ("none", {"CUDA_VISIBLE_DEVICES": "MIG-1234"}, "partitioned (MIG)"),
        ("first-lost", {"CUDA_VISIBLE_DEVICES": "0,1"}, "the NVIDIA driver failed"),
        ("first-lost", {"CUDA_VISIBLE_DEVICES": "GPU-2,GPU-1"}, "GPU-1 does not answer"),
    ],
)
def test_faults(driver, fault, env, said):
    done = command("nemo-overlap", "probe", env=driver.answer("h100", fault=fault) | env)
    assert done.returncode == 1
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_a_hung_driver(driver):
    impatient = "from nemo_overlap.node import probe; probe.TIMEOUT_S = 0.2; probe.probe()"
    done = command("python", "-c", impatient, env=driver.answer("h100", fault="hang"), timeout=30)
    assert "did not answer in 0.2 s" in done.stderr


@pytest.mark.parametrize(
    ("fault", "visible", "indices"),
    [
        ("odd-one", "1, 2", [1, 2]),
        ("first-lost", "3,1", [3, 1]),
        ("first-lost", "GPU-5,GPU-30", [4, 2]),
        ("none", "2,-1,3", [2]),
        ("none", "7,8,0", [7]),
    ],
)
def test_only_visible_gpus_are_opened_and_in_the_order_of_cuda(driver, fault, visible, indices):
    env = driver.answer("h100", fault=fault, near=[([n], [n // 4]) for n in range(8)])
    node = probed(env | {"CUDA_VISIBLE_DEVICES": visible})
    assert (node.count, node.nearest) == (len(indices), tuple(Nearest((n,), (n // 4,)) for n in indices))


def test_what_is_nearest_on_a_large_node(driver):
    near = [([*range(56), *range(112, 168)], [0]), ([63, 64, 511], [1, 70])]
    env = driver.answer("h100", count=2, near=near)
    node = probed(env)
    assert node.nearest == tuple(Nearest(tuple(cpus), tuple(nodes)) for cpus, nodes in near)
    assert Probe.from_dict({"format": 1, **asdict(node)}) == node
    assert "CPUs 0-55,112-167, memory nodes 0" in command("nemo-overlap", "probe", env=env).stdout


def test_a_driver_that_keeps_silent_on_affinity_and_links(driver):
    node = probed(driver.answer("h100", count=2))
    assert (node.nearest, node.nvlink_domain, node.gpu.nvlink_domain) == ((Nearest(), Nearest()), None, 8)


@pytest.mark.parametrize(
    ("nvlink", "visible", "domain"),
    [(8, "0,1,2,3,4,5,6,7", 8), (4, "0,1,2,3,4,5,6,7", 4), (1, "0,1", 1), (2, "2,3", 2), (2, "0,2,1,3", 1)],
)
def test_the_links_of_an_unknown_card(driver, nvlink, visible, domain):
    gpu = probed(driver.answer("future", nvlink=nvlink) | {"CUDA_VISIBLE_DEVICES": visible}).gpu
    assert (gpu.key, gpu.nvlink_domain, bool(gpu.nvlink_gb_per_s)) == ("x900", domain, domain > 1)


def test_the_smallest_card_of_a_node_counts(driver):
    assert probed(driver.answer("h100", fault="last-halved")).gpu.memory_gib == 40


def test_a_gpu_without_memory_of_its_own_has_the_hosts(driver):
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024**2
    assert probed(driver.answer((12, 1, 0, "NVIDIA GB10"), count=1)).memory_mib == host_mib


def test_the_fabric_is_read_without_the_bindings_own_record(driver):
    """Up to 13.580 that record has the wrong size. The cluster here begins with a zero byte."""
    node = probed(driver.answer("gb200", fabric=7), "import pynvml; del pynvml.c_nvmlGpuFabricInfo_t")
    assert node.fabric == "0007" + "00" * 14 + ".2"


@pytest.mark.parametrize(
    ("first", "said"),
    [
        ("import sys; sys.modules['pynvml'] = None", "cannot ask the driver"),
        ("import pynvml; del pynvml.nvmlDeviceGetGpuFabricInfo", "too old to have nvmlDeviceGetGpuFabricInfo"),
        ("import pynvml; del pynvml.nvmlDeviceGetCudaComputeCapability", "too old to have nvmlDeviceGetCuda"),
    ],
)
def test_bindings_that_are_missing_or_too_old(driver, first, said):
    done = command(
        "python", "-c", f"{first}; from nemo_overlap.node.probe import probe; probe()", env=driver.answer("gb200")
    )
    last = done.stderr.splitlines()[-1]
    assert "JobError: error [unsupported-version] On " in last
    assert said in last
    assert last.endswith("pip install --upgrade nvidia-ml-py")


def test_only_active_nics_count(tmp_path, monkeypatch):
    for name, state in {"mlx5_0": "4: ACTIVE", "mlx5_1": "1: DOWN"}.items():
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(state)
        (port / "rate").write_text("400 Gb/sec (4X NDR)")
    monkeypatch.setattr(probe, "INFINIBAND", tmp_path)
    assert probe._nics() == {"mlx5_0/1": 400}


@pytest.mark.parametrize(
    ("node", "said"),
    [
        (Probe("NVIDIA H100 80GB HBM3", (9, 0), 81000, 8, nics={str(n): 400 for n in range(7)}), None),
        (Probe(*H100, 8, nics={"one": 400}), "link_gbps=50"),
        (Probe(*H100, 4, nics=FAST), "needs 8 GPUs a node and sees 4"),
        (Probe(*H100, 1, nics=FAST), "gpus_per_task, --gpu-bind"),
        (Probe(*H100, 8, nics=FAST, nvlink_domain=8), None),
        (Probe(*H100, 8, nics=FAST, nvlink_domain=1), "NVLink domain here is 1; plans for h100 count on 8"),
        (Probe(*H100, 8), "assumes a network of 400 Gb/s"),
        (Probe("NVIDIA GB200", (10, 0), 189471, 8, nics=FAST), "no NVLink fabric"),
    ],
)
def test_a_node_that_contradicts_the_plan(node, said):
    messages = [finding.message for finding in contradictions(node, plan_of().job)]
    assert [said in message for message in messages] == ([True] if said else [])


@pytest.mark.parametrize(
    ("node", "keys"),
    [
        (Probe(*H100, 8), {"num_nodes": 1}),
        (Probe(*H100, 8), {"link_gbps": 200}),
        (Probe("NVIDIA GB200", (10, 0), 189471, 4, "rack"), {"gpu": "gb200", "num_nodes": 16, "num_gpus_per_node": 4}),
    ],
)
def test_a_network_that_is_unused_or_stated_needs_no_check(node, keys):
    assert list(contradictions(node, plan_of(**keys).job)) == []


def test_a_probe_file_of_format_1_opens():
    stored = {
        "format": 1,
        "name": "NVIDIA B200",
        "capability": [10, 0],
        "memory_mib": 183359,
        "count": 8,
        "fabric": None,
        "nics": {"mlx5_0/1": 400.0},
    }
    added = {"gpu": "b200", "capability": (10, 0), "nearest": (), "nvlink_domain": None}
    assert Probe.from_dict(stored).to_dict() == stored | added
    by_hand = stored | {"nearest": [{"cpus": "0-2,8", "memory_nodes": [1.0]}]}
    assert Probe.from_dict(by_hand).nearest == (Nearest((0, 1, 2, 8), (1,)),)
    for damage, said in [
        ({"format": 2}, "newer"),
        ({"count": "many"}, "count"),
        ({"capability": 9}, "major and a minor"),
        ({"nearest": [0, 1]}, "nearest .* a list with the cpus"),
        ({"nearest": [{"cpus": [-1]}]}, "nearest .* must be a whole number"),
        ({"nvlink_domain": 0}, "nvlink_domain"),
        ({"Count": 4}, "'count' is given twice"),
    ]:
        with pytest.raises(JobError, match=said):
            Probe.from_dict(stored | damage)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("\x1b[32mNVIDIA B200\x1b[0m", "NVIDIA B200"),
        ("B200\x1b]0;title\x07\x9b2J", r"B200\x1b]0;title\x07\x9b2J"),
        ("Card \U0001f468\u200d\U0001f3a8", "Card \U0001f468\u200d\U0001f3a8"),
        ("Card \ud83d", "Card \ufffd"),
    ],
    ids=["colours", "other controls", "an emoji", "half an emoji"],
)
def test_the_names_in_a_probe_file_are_safe_to_show(tmp_path, written, read):
    stored = Probe(written, (10, 0), 183359, 8, fabric=written, nics={written: 400}).to_dict()
    (file := tmp_path / "probe.json").write_text(json.dumps(stored))
    node = Probe.from_dict(read_mapping(file, "a hardware file"))
    assert (node.name, node.fabric, *node.nics) == (read, read, read)
    done = command("nemo-overlap", "explain", "llama3_8b_perf", "--hardware", file)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout + done.stderr
