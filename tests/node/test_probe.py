"""The real NVML bindings, over a stand-in for the driver's library."""

import json

import pytest

from nemo_overlap.node import probe
from nemo_overlap.node.probe import Probe, contradictions
from nemo_overlap.plan.findings import JobError
from tests.support.commands import command
from tests.support.plans import plan_of

pytestmark = pytest.mark.quick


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


@pytest.mark.parametrize("visible", ["1, 2", "GPU-2,GPU-3"])
def test_only_visible_gpus_count(driver, visible):
    env = driver.answer("h100", fault="odd-one") | {"CUDA_VISIBLE_DEVICES": visible}
    assert json.loads(command("nemo-overlap", "probe", "--json", env=env).stdout)["count"] == 2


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
        (Probe("NVIDIA H100 80GB HBM3", (9, 0), 81559, 8, nics={"one": 400}), "link_gbps=50"),
        (Probe("NVIDIA H100 80GB HBM3", (9, 0), 65000, 8), "has 63 GiB"),
        (Probe("NVIDIA H100 80GB HBM3", (9, 0), 81559, 4), "needs 8 GPUs a node and sees 4"),
        (Probe("NVIDIA GB200", (10, 0), 189471, 8), "no NVLink fabric"),
    ],
)
def test_a_node_that_contradicts_the_plan(node, said):
    messages = [finding.message for finding in contradictions(node, plan_of().job)]
    assert [said in message for message in messages] == ([True] if said else [])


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
    assert Probe.from_dict(stored).to_dict() == stored | {"gpu": "b200", "capability": (10, 0), "nearest": ()}
    for damage, said in [
        ({"format": 2}, "newer"),
        ({"count": "many"}, "count"),
        ({"capability": 9}, "major and a minor"),
    ]:
        with pytest.raises(JobError, match=said):
            Probe.from_dict(stored | damage)
