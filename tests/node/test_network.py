"""What a site has set for NCCL wins over our defaults."""

import json
import os
import sys

import pytest

from nemo_overlap.node import boot, network
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.site_network import SiteNetwork
from nemo_overlap.recipes import RECIPES
from tests.support.commands import command
from tests.support.plans import codes, plan_of

pytestmark = pytest.mark.quick

CHUNK = "NCCL_P2P_NET_CHUNKSIZE"


def nccl_variables(env):
    return {name: value for name, value in env.items() if name.startswith("NCCL_")}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "SYSTEM_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(network, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr("pwd.getpwuid", lambda _: type("Entry", (), {"pw_dir": str(tmp_path)}))
    monkeypatch.setattr(os, "environ", {})
    return tmp_path


def test_the_files_are_read_as_nccl_reads_them(site):
    (site / "nccl.conf").write_text(
        f"# NCCL_ALGO=Tree\n{CHUNK}=1\nNCCL_NVLS_ENABLE=1\r\nNCCL_CTA_POLICY = 1\nNCCL_DEBUG=WARN"
    )
    (site / ".nccl.conf").write_text(f"{CHUNK}=2\n{CHUNK}=3\n")
    assert network.site_network() == SiteNetwork({CHUNK: "2", "NCCL_NVLS_ENABLE": "1"})
    os.environ["NCCL_CONF_FILE"] = str(site / "missing")
    assert network.site_network().settings[CHUNK] == "1"


def test_a_clouds_plugin_is_known_by_its_adapter_or_its_variables(site):
    assert network.site_network().plugin is None
    (site / "rdmap0/device").mkdir(parents=True)
    (site / "rdmap0/device/driver").symlink_to(site / "drivers/efa")
    (site / "drivers/efa").mkdir(parents=True)
    assert "AWS" in network.site_network().plugin
    (site / "nccl.conf").write_text("NCCL_NET=gIB\n")
    assert "Google" in network.site_network().plugin


def booted(driver, gpu, **env):
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    done = command("nemo-overlap", "exec", "llama3_70b_perf", "fsdp=false", "--", *dump, env=driver.answer(gpu) | env)
    return nccl_variables(json.loads(done.stdout)), done.stderr


def test_the_boot_stage_keeps_the_files_value_and_the_shell_beats_both(driver, tmp_path):
    (file := tmp_path / "nccl.conf").write_text(f"{CHUNK}=131072\nNCCL_NVLS_ENABLE=1\n")
    env, _ = booted(driver, "h100", NCCL_CONF_FILE=str(file), NCCL_NVLS_ENABLE="2")
    assert (env[CHUNK], env["NCCL_NVLS_ENABLE"]) == ("131072", "2")


def test_beside_a_plugin_the_boot_stage_sets_none_of_nccls_variables(driver):
    shim = {"NCCL_SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE": "/config"}
    env, said = booted(driver, "gb200", **shim)
    assert (env, "note [site-network]" in said) == (shim, True)


def test_without_a_boot_stage_the_node_still_sets_them_around_the_sites(site, monkeypatch):
    (site / "nccl.conf").write_text("NCCL_NVLS_ENABLE=1\n")
    monkeypatch.setattr(boot, "probe", lambda: Probe("NVIDIA H100 80GB HBM3", (9, 0), 81559, 8))
    task = Task(*describe(RECIPES["llama3_70b_perf"], Pins()))
    os.environ[JOB_VARIABLE] = Submission((task,)).encode()
    boot.node_for(task.digest)
    assert nccl_variables(os.environ) == {CHUNK: "2097152", "NCCL_NVLS_ENABLE": "1"}


def test_a_variant_with_registered_buffers_does_not_turn_on_what_the_site_turned_off():
    plan = plan_of("llama3_8b", precision="fp8", hardware={"network": SiteNetwork({"NCCL_NVLS_ENABLE": "0"})})
    assert (plan.layout.buffer_registration, plan.env["NCCL_NVLS_ENABLE"]) == (True, "0")


@pytest.mark.parametrize("theirs", [SiteNetwork({CHUNK: "131072"}), SiteNetwork(plugin="a plugin")])
def test_a_request_wins_over_the_site_with_a_warning(theirs):
    plan = plan_of(request={"p2p_chunk_size": 4096}, hardware={"network": theirs})
    assert (plan.env[CHUNK], codes(plan, "warning")) == ("4096", {"site-overridden"})
    assert codes(plan_of(hardware={"network": theirs}), "warning") == set()
