"""The real boot stage and the real kernel calls, on a stand-in driver whose GPUs lie near one CPU each."""

import json
import os
import sys

import pytest

from nemo_overlap.node import binding
from nemo_overlap.node.probe import Nearest
from nemo_overlap.node.torchrun import torchrun_options
from tests.support.commands import BIN, command
from tests.support.loopback import isolated

CPUS = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
NEAR = [([cpu], [0]) for cpu in CPUS[:2]]

WITNESS = """
import json, os, sys
policy = open("/proc/self/numa_maps").readline().split()[1]
seen = [int(os.getenv("LOCAL_RANK", -1)), sorted(os.sched_getaffinity(0)), policy, os.getenv("PYTHONPATH", "")]
sys.stdout.write(json.dumps(seen) + "\\n")
"""
ONE_OF_TWO_TASKS = {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}


def boot(driver, *launcher, env, keys=(), near=NEAR):
    job = ["llama3_8b_perf", "num_gpus_per_node=2", "num_nodes=4", *keys]
    node = driver.answer("h100", count=2, near=near) | {"PYTHONPATH": ""} | env
    done = command("nemo-overlap", "exec", *job, "--", *launcher, sys.executable, "-c", WITNESS, env=node)
    assert done.returncode == 0, done.stderr
    return sorted(map(json.loads, done.stdout.splitlines())), done.stderr


@pytest.mark.quick
@pytest.mark.parametrize(("visible", "cpu"), [("0,1", 1), ("1,0", 0)])
def test_a_slurm_task_is_bound_near_its_own_gpu(driver, visible, cpu):
    [seen], said = boot(driver, env=ONE_OF_TWO_TASKS | {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": visible})
    assert seen[1:3] == [[CPUS[cpu]], "prefer:0"]
    assert f"local rank 1 is bound to CPUs {CPUS[cpu]}, memory prefer:0." in said


@pytest.mark.quick
@pytest.mark.parametrize("reason", [dict(keys=["numa_binding=false"]), dict(near=())], ids=["key", "driver"])
def test_it_stays_unbound_on_request_or_where_the_driver_does_not_say(driver, reason):
    [seen], said = boot(driver, env=ONE_OF_TWO_TASKS | {"SLURM_LOCALID": "1"}, **reason)
    assert (seen[1:3], "bound" in said) == ([CPUS, "default"], False)


# pyxis sets LOCAL_RANK for torchrun itself, and a shell may be one of several tasks of its step.
@pytest.mark.parametrize("env", [{"LOCAL_RANK": "0"}, ONE_OF_TWO_TASKS], ids=["pyxis", "in a step"])
def test_each_rank_of_torchrun_is_bound_near_its_own_gpu(driver, env):
    torchrun = [BIN / "python", *torchrun_options(2), "--no-python"]
    seen, _ = boot(driver, *isolated(), *torchrun, env=env)
    assert seen == [[rank, [CPUS[rank]], "prefer:0", ""] for rank in (0, 1)]


@pytest.mark.quick
def test_an_inner_exec_can_turn_the_binding_off(driver):
    inner = [BIN / "nemo-overlap", "exec", "llama3_8b_perf", "num_gpus_per_node=2", "num_nodes=4", "numa_binding=false"]
    [seen], _ = boot(driver, *inner, "--", "env", "TORCHELASTIC_RUN_ID=1", "LOCAL_RANK=1", env={})
    assert seen == [1, CPUS, "default", ""]


@pytest.mark.quick
def test_a_rank_that_sees_other_gpus_than_the_boot_stage_is_left_unbound(driver):
    as_torchrun = ["env", "TORCHELASTIC_RUN_ID=1", "LOCAL_RANK=0", "CUDA_VISIBLE_DEVICES=1"]
    [seen], said = boot(driver, *as_torchrun, env=ONE_OF_TWO_TASKS)
    assert (seen[1:3], "CUDA_VISIBLE_DEVICES has changed" in said) == ([CPUS, "default"], True)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("allowed", "bound"),
    [
        (range(112), range(56, 112)),
        (range(448), range(56, 112)),
        (range(50, 64), range(56, 64)),
        (range(43, 57), None),
        (range(14), None),
    ],
)
def test_it_stays_within_what_slurm_gave_and_never_squeezes_a_rank(monkeypatch, allowed, bound):
    masks = [set(allowed)]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: masks.append(cpus))
    monkeypatch.setenv("SLURM_LOCALID", "1")
    said = binding.bind_this_rank([Nearest(tuple(range(56))), Nearest(tuple(range(56, 112)))])
    assert masks[-1] == set(bound or allowed)
    assert ("is not bound" in said) == (bound is None)
